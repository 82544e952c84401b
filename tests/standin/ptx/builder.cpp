#include "ptx/builder.hpp"

#include "error.hpp"
#include "machine/memory.hpp"

#include <algorithm>
#include <cstring>

namespace standin {

Slot Builder::new_slot(unsigned bits) {
    const Slot slot = program.registers.size();
    Row row{};
    row.words.fill(junk * 0x01010101U);
    program.registers.resize(slot + (bits == 64 ? 2 : 1), row);
    return slot;
}

Slot Builder::constant(uint64_t value, unsigned bits) {
    const bool wide = bits == 64;
    const auto [entry, is_new] = constants_.try_emplace({value, wide});
    if (!is_new) return entry->second;
    const Slot slot = entry->second = new_slot(bits);
    auto *bytes = reinterpret_cast<char *>(&program.registers[slot]);
    const size_t size = wide ? 8 : 4;
    for (unsigned lane = 0; lane < warp_size; lane++)
        std::memcpy(bytes + lane * size, &value, size);
    return slot;
}

uint64_t Builder::new_variable(Space space, uint32_t size, uint32_t alignment) {
    if (size > Variable::window / 2) refuse_ptx("a variable of ", size, " bytes");
    uint32_t &end = space == Space::param    ? program.parameter_bytes
                    : space == Space::shared ? program.shared_bytes
                                             : program.local_bytes;
    const uint32_t offset = (end + alignment - 1) / alignment * alignment;
    end = offset + size;
    program.variables.push_back({space, size, offset});
    return Variable::address_of(program.variables.size() - 1);
}

Instruction &Builder::emit(Handler run, std::initializer_list<Slot> slots) {
    program.source.push_back(source);
    Instruction &instruction = program.code.emplace_back();
    instruction.run = run;
    std::copy(slots.begin(), slots.end(), instruction.slots.begin());
    return instruction;
}

Instruction &Builder::emit(Flow flow, std::initializer_list<Slot> slots) {
    Instruction &instruction = emit(nullptr, slots);
    instruction.flow = flow;
    return instruction;
}

} // namespace standin
