// Puts a Program together.
#pragma once

#include "machine/program.hpp"

#include <initializer_list>
#include <map>

namespace standin {

class Builder {
  public:
    Program program;
    std::string_view source; // of what is being emitted

    Slot new_slot(unsigned bits);
    Slot constant(uint64_t value, unsigned bits);

    // Returns its address in its state space.
    uint64_t new_variable(Space space, uint32_t size, uint32_t alignment);

    // The reference lasts until the next call.
    Instruction &emit(Handler run, std::initializer_list<Slot> slots);
    Instruction &emit(Flow flow, std::initializer_list<Slot> slots);

  private:
    std::map<std::pair<uint64_t, bool>, Slot> constants_;
};

} // namespace standin
