// The instructions that the stand-in knows, as NVIDIA's PTX ISA defines them.
#pragma once

#include "ptx/statement.hpp"

namespace standin {

void decode_instruction(Statement &s);

// Each returns false if the instruction is not of its family.
bool decode_access(Statement &s);
bool decode_bits(Statement &s);
bool decode_collective(Statement &s);
bool decode_comparison(Statement &s);
bool decode_conversion(Statement &s);
bool decode_float(Statement &s);
bool decode_integer(Statement &s);

using Family = std::initializer_list<std::pair<std::string_view, void (*)(Statement &)>>;

inline bool decode_among(Statement &s, Family family) {
    for (const auto &[name, decode] : family) {
        if (name != s.name) continue;
        decode(s);
        return true;
    }
    return false;
}

} // namespace standin
