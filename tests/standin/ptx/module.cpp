#include "ptx/module.hpp"

#include "error.hpp"

namespace standin {

namespace {

std::vector<Declaration> parse_parameters(Tokens &tokens) {
    std::vector<Declaration> list;
    if (!tokens.accept("(") || tokens.accept(")")) return list;
    do list.push_back(parse_declaration(tokens));
    while (tokens.accept(","));
    tokens.expect(")");
    return list;
}

} // namespace

std::optional<Space> space_named(std::string_view directive) {
    if (directive == ".global") return Space::global;
    if (directive == ".const") return Space::constant;
    if (directive == ".shared") return Space::shared;
    if (directive == ".local") return Space::local;
    if (directive == ".param") return Space::param;
    return std::nullopt;
}

Type parse_type(Tokens &tokens) {
    const std::string_view word = tokens.next();
    const auto type = word.empty() ? std::nullopt : type_named(word.substr(1));
    if (!type) refuse_ptx("unknown type `", word, "`");
    return *type;
}

Declaration parse_declaration(Tokens &tokens) {
    const auto space = space_named(tokens.peek());
    if (!space) refuse_ptx("unknown directive `", tokens.peek(), "`");
    tokens.next();
    Declaration declared{*space, {}, 0, 0, 0, {}};
    if (tokens.accept(".align")) declared.alignment = tokens.integer();
    declared.size = declared.element_bytes = parse_type(tokens).bits / 8;
    if (!declared.alignment) declared.alignment = declared.size;
    if (tokens.accept(".ptr")) { // promises about what a parameter points to
        tokens.accept(".global");
        if (tokens.accept(".align")) tokens.integer();
    }
    declared.name = tokens.next();
    while (tokens.accept("[")) {
        declared.size *= tokens.at_number() ? tokens.integer() : 0;
        tokens.expect("]");
    }
    if (tokens.accept("=")) {
        declared.initializer = tokens.ahead_to(';');
        while (!tokens.peek().empty() && tokens.peek() != ";") tokens.next();
    }
    return declared;
}

void Module::parse_function(Tokens &tokens) {
    Function function{};
    function.is_kernel = tokens.next() == ".entry";
    function.results = parse_parameters(tokens);
    function.name = tokens.next();
    function.parameters = parse_parameters(tokens);
    while (tokens.peek() != "{") {
        const std::string_view directive = tokens.next();
        if (directive == ";") return; // only a prototype
        if (directive == ".maxntid") {
            function.most_threads = tokens.integer();
            while (tokens.accept(",")) function.most_threads *= tokens.integer();
        } else if (directive == ".minnctapersm" || directive == ".maxnreg") {
            tokens.integer(); // these only steer the allocation of registers
        } else if (directive != ".noreturn") {
            refuse_ptx("unknown directive `", directive, "` on ", function.name);
        }
    }
    function.body = tokens.skip_block();
    functions[function.name] = function;
}

Module::Module(std::string text) : text_(std::move(text)) {
    for (Tokens tokens(text_); !tokens.peek().empty();) {
        const std::string_view word = tokens.peek();
        if (word == ".version" || word == ".file") {
            tokens.skip_line();
        } else if (tokens.accept(".target")) {
            architecture = std::strtoul(std::string(tokens.next()).c_str() + 3, nullptr, 10);
        } else if (tokens.accept(".address_size")) {
            tokens.expect("64");
        } else if (tokens.accept(".section")) { // for debuggers
            tokens.next();
            tokens.skip_block();
        } else if (word == ".visible" || word == ".weak" || word == ".extern") {
            tokens.next();
        } else if (word == ".entry" || word == ".func") {
            parse_function(tokens);
        } else {
            const Declaration declared = parse_declaration(tokens);
            tokens.expect(";");
            variables[declared.name] = declared;
        }
    }
}

} // namespace standin
