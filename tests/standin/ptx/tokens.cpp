#include "ptx/tokens.hpp"

#include "error.hpp"

#include <algorithm>
#include <charconv>

namespace standin {

namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

bool is_in_word(char c) {
    return is_digit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' ||
           c == '$' || c == '%' || c == '.';
}

size_t past(std::string_view text, std::string_view end, size_t from) {
    const size_t found = text.find(end, from);
    return found == std::string_view::npos ? text.size() : found + end.size();
}

// The length of the comment or string that `text` starts with, or 0.
size_t quoted_length(std::string_view text) {
    if (text[0] == '"') return past(text, "\"", 1);
    if (text[0] != '/') return 0;
    if (text.substr(0, 2) == "//") return past(text, "\n", 2);
    return text.substr(0, 2) == "/*" ? past(text, "*/", 2) : 0;
}

} // namespace

void Tokens::skip_space() {
    while (!rest_.empty() && rest_[0] != '"') {
        const size_t length = rest_[0] <= ' ' ? 1 : quoted_length(rest_);
        if (length == 0) return;
        rest_.remove_prefix(length);
    }
}

std::string_view Tokens::next() {
    skip_space();
    size_t length = 0;
    while (length < rest_.size()) {
        if (is_in_word(rest_[length]))
            length++;
        else if (rest_[length] == ':' && rest_.substr(length, 2) == "::")
            length += 2;
        else
            break;
    }
    if (length == 0 && !rest_.empty()) length = std::max<size_t>(1, quoted_length(rest_));
    const std::string_view consumed = token_;
    token_ = rest_.substr(0, length);
    rest_.remove_prefix(length);
    return consumed;
}

bool Tokens::accept(std::string_view token) {
    if (token_ != token) return false;
    next();
    return true;
}

void Tokens::expect(std::string_view token) {
    if (!accept(token)) refuse_ptx("expected `", token, "` and found `", token_, "`");
}

bool Tokens::at_number() const { return !token_.empty() && (is_digit(token_[0]) || token_ == "-"); }

uint64_t Tokens::integer() {
    const bool negative = accept("-");
    const std::string_view word = next();
    std::string_view digits = word;
    if (!digits.empty() && digits.back() == 'U') digits.remove_suffix(1);
    int base = 10;
    if (digits.size() > 1 && digits[0] == '0') {
        base = digits[1] == 'x' || digits[1] == 'X' ? 16 : digits[1] == 'b' ? 2 : 8;
        digits.remove_prefix(base == 8 ? 1 : 2);
    }
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base);
    if (error != std::errc() || end != digits.end()) refuse_ptx("`", word, "` is not an integer");
    return negative ? -value : value;
}

std::string_view Tokens::ahead_to(char end) const {
    const std::string_view text(token_.data(), token_.size() + rest_.size());
    return text.substr(0, text.find(end));
}

std::string_view Tokens::skip_block() {
    const char *start = token_.data();
    size_t at = 0;
    for (unsigned depth = 1; depth > 0; at++) {
        if (at >= rest_.size()) refuse_ptx("a `{` is never closed");
        const char c = rest_[at];
        if (c == '{') depth++;
        if (c == '}') depth--;
        if (c == '/' || c == '"') at += std::max<size_t>(1, quoted_length(rest_.substr(at))) - 1;
    }
    rest_.remove_prefix(at);
    next();
    return {start, at + 1};
}

void Tokens::skip_line() {
    rest_.remove_prefix(past(rest_, "\n", 0));
    next();
}

} // namespace standin
