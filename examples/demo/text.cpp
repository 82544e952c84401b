#include "text.hpp"

#include <algorithm>
#include <array>
#include <clocale>
#include <cmath>
#include <cstring>
#include <cwchar>
#include <cwctype>
#include <filesystem>
#include <fstream>
#include <set>
#include <stdexcept>

namespace fs = std::filesystem;

static std::string read_clean(const std::string &path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) throw std::runtime_error("cannot read '" + path + "': " + std::strerror(errno));
    if (fs::is_directory(path))
        throw std::runtime_error("'" + path + "' is a directory, not a text file");
    std::string text;
    for (char byte = 0; file.get(byte);)
        if (byte != '\r' || file.peek() != '\n') text += byte;
    if (file.bad()) throw std::runtime_error("cannot read all of '" + path + "'");
    if (text.compare(0, 3, "\xEF\xBB\xBF") == 0) text.erase(0, 3);
    return text;
}

// A model of bytes would train on these, and learn mostly that every other byte is zero.
static void require_narrow_text(const std::string &text, const std::string &path) {
    const bool has_mark =
        text.compare(0, 2, "\xFF\xFE") == 0 || text.compare(0, 2, "\xFE\xFF") == 0;
    const size_t zeros = std::count(text.begin(), text.end(), '\0');
    if (!has_mark && zeros <= text.size() / 500) return; // an export may leave a stray one
    throw std::runtime_error("'" + path + "' is not UTF-8: it " +
                             (has_mark
                                  ? "starts with the byte-order mark of UTF-16 or UTF-32"
                                  : "has many zero bytes, as UTF-16, UTF-32 and binary files do") +
                             ". Save it as UTF-8");
}

std::string read_text(const std::string &path) {
    std::string text = read_clean(path);
    require_narrow_text(text, path);
    if (text.empty()) throw std::runtime_error("'" + path + "' is empty");
    if (text.size() < min_text_bytes)
        throw std::runtime_error("'" + path + "' is too short: " + std::to_string(text.size()) +
                                 " bytes, and training needs " + std::to_string(min_text_bytes));
    return text;
}

std::string read_project_text() {
    const std::set<fs::path> kinds = {".md", ".c", ".h", ".cu", ".cuh", ".cpp", ".hpp"};
    const fs::path root = O8_SOURCE_DIR;
    std::set<fs::path> files; // sorted, so that the text is the same on every file system
    if (fs::exists(root / "README.md")) files.insert(root / "README.md");
    for (const char *folder : {"docs", "include", "src", "quant", "kernels", "bench", "examples"}) {
        if (!fs::is_directory(root / folder)) continue;
        for (const auto &entry : fs::recursive_directory_iterator(root / folder))
            if (entry.is_regular_file() && kinds.count(entry.path().extension()))
                files.insert(entry.path());
    }
    std::string text;
    for (const fs::path &file : files) text += read_clean(file);
    if (text.size() < min_text_bytes)
        throw std::runtime_error("the sources are no longer in " + root.string() + "; use --text");
    return text;
}

Corpus split(const std::string &text) {
    const size_t passage = std::min<size_t>(2048, text.size() / 10);
    Corpus corpus;
    for (size_t i = 0; i * passage < text.size(); i++)
        (i % 10 == 9 ? corpus.held_out : corpus.train).append(text, i * passage, passage);
    return corpus;
}

double frequency_loss(const Corpus &corpus) {
    std::array<double, 256> counts{};
    for (const unsigned char byte : corpus.train) counts[byte]++;
    double sum = 0;
    for (const unsigned char byte : corpus.held_out) // one more of each byte, for the unseen ones
        sum -= std::log((counts[byte] + 1) / double(corpus.train.size() + counts.size()));
    return sum / double(corpus.held_out.size());
}

std::string printable(const std::string &bytes) {
    std::setlocale(LC_CTYPE, "C.UTF-8");
    std::string shown;
    for (size_t at = 0; at < bytes.size();) {
        wchar_t character = 0;
        std::mbstate_t state{};
        const size_t left = bytes.size() - at;
        const size_t length = std::mbrtowc(&character, &bytes[at], left, &state);
        const bool fit =
            length <= left && (std::iswprint(character) || character == '\n' || character == '\t');
        shown += fit ? bytes.substr(at, length) : "?";
        at += fit ? length : 1;
    }
    return shown;
}
