// The outline of a PTX text. Bodies stay text until a kernel is first launched.
#pragma once

#include "machine/program.hpp"
#include "ptx/tokens.hpp"
#include "ptx/types.hpp"

#include <map>

namespace standin {

struct Declaration {
    Space space;
    std::string_view name;
    uint32_t element_bytes, size, alignment;
    std::string_view initializer;
};

// Of a variable or a parameter, from its state space on. The `;` or `,` is left.
Declaration parse_declaration(Tokens &tokens);
std::optional<Space> space_named(std::string_view directive);
Type parse_type(Tokens &tokens);

struct Function {
    std::string_view name;
    bool is_kernel;
    std::vector<Declaration> results, parameters;
    uint32_t most_threads = 1024;
    std::string_view body;
};

class Module {
  public:
    explicit Module(std::string text);
    Module(const Module &) = delete;
    Module &operator=(const Module &) = delete;

    unsigned architecture = 0;
    std::map<std::string_view, Function> functions;
    std::map<std::string_view, Declaration> variables;

  private:
    void parse_function(Tokens &tokens);

    std::string text_;
};

} // namespace standin
