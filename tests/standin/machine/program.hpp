// A kernel, decoded for a warp to run: calls are inlined, and every operand is a slot.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace standin {

constexpr unsigned warp_size = 32;
using Mask = uint32_t; // a bit for each lane

// Where a register or a constant is in a warp's register file: 32 or 64 bits for each lane.
using Slot = uint32_t;

struct alignas(64) Row {
    std::array<uint32_t, warp_size> words;
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp &, const Instruction &);

enum class Flow : uint8_t {
    next,
    branch,     // to `immediate`, for lanes whose slot 0 is not `negated`
    collective, // of the lanes that slot 0 names
    barrier,
    exit
};

enum class Space : uint8_t { generic, global, constant, shared, local, param };

struct Instruction {
    Handler run = nullptr;
    std::array<Slot, 6> slots{};
    int64_t immediate = 0;
    Flow flow = Flow::next;
    Space space = Space::generic;
    bool negated = false;
};

// Shared, local and parameter memory. Each variable has a window of addresses to itself, so that an
// overrun or an access through the wrong state space meets nothing.
struct Variable {
    static constexpr uint64_t window = 1 << 20;
    static constexpr uint64_t generic_base = 1ULL << 62; // what cvta adds
    static constexpr uint64_t address_of(size_t index) { return (index + 1) * window; }
    static constexpr size_t index_at(uint64_t address) { return address / window - 1; }

    Space space;
    uint32_t size;   // 0 for dynamic shared memory
    uint32_t offset; // among the kernel's arguments, or in a lane's local memory
};

using Extent = std::array<uint32_t, 3>;

struct SpecialRegister {
    enum Kind { tid, ntid, ctaid, nctaid, laneid } kind;
    unsigned axis;
    Slot slot;
};

struct Program {
    std::string name;
    std::vector<Instruction> code;
    std::vector<std::string_view> source; // of each instruction
    std::vector<Variable> variables;      // the kernel's parameters first
    std::vector<SpecialRegister> special_registers;
    std::vector<Row> registers; // as they start: constants, and junk
    uint32_t parameter_count = 0, parameter_bytes = 0, local_bytes = 0, shared_bytes = 0;
    uint32_t most_threads = 1024;
    bool has_barrier = false;
};

} // namespace standin
