// A warp's lanes run each instruction together for as long as they agree. History sees to it that
// no kernel gains from that.
#pragma once

#include "machine/memory.hpp"
#include "machine/program.hpp"

#include <cstring>
#include <type_traits>

namespace standin {

constexpr Mask all_lanes = UINT32_MAX;

// What a slot holds for each lane. A predicate is all ones or zero.
template <class T> using Word = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class To, class From> To bit_cast(From from) { return __builtin_bit_cast(To, from); }

template <class T> T from_word(Word<T> word) {
    if constexpr (std::is_floating_point_v<T>)
        return bit_cast<T>(word);
    else
        return static_cast<T>(word);
}

template <class T> Word<T> to_word(T value) {
    if constexpr (std::is_floating_point_v<T>)
        return bit_cast<Word<T>>(value);
    else if constexpr (std::is_same_v<T, bool>)
        return value ? UINT32_MAX : 0;
    else
        return static_cast<Word<T>>(value); // NOLINT(bugprone-signed-char-misuse,cert-str34-c)
}

inline unsigned first_lane(Mask mask) { return __builtin_ctz(mask); }

template <class Visit> void each_lane(Mask mask, Visit visit) {
    for (; mask; mask &= mask - 1) visit(first_lane(mask));
}

inline constexpr auto lane_bit = [] {
    std::array<Mask, warp_size> bits{};
    for (unsigned lane = 0; lane < warp_size; lane++) bits[lane] = 1U << lane;
    return bits;
}();

// What the warps of a launch share.
struct Grid {
    const Program &program;
    Memory &memory;
    History &history;
    const void *context;
    uint8_t *arguments;
    std::vector<std::unique_ptr<Region>> shared; // by variable
    uint64_t random;

    uint32_t draw() { return (random = random * 6364136223846793005 + 1442695040888963407) >> 32; }
};

struct Warp {
    // Lanes that are at one instruction.
    struct Group {
        const Instruction *at;
        Mask lanes;
        bool waits;
    };

    Grid &grid;
    Row *registers;
    std::vector<uint8_t> local;
    unsigned first_thread = 0;
    Mask live = 0, active = 0;
    std::vector<Group> groups;

    // For reports.
    const Instruction *current = nullptr;
    unsigned current_lane = 0;

    template <class T> Word<T> *lanes(Slot slot) const {
        return reinterpret_cast<Word<T> *>(registers + slot);
    }

    // Sets the active lanes of a slot to `value(lane)`, which is called for the others too.
    template <class T, class Value> void assign(Slot slot, Value value) const {
        alignas(64) Word<T> results[warp_size];
        for (unsigned lane = 0; lane < warp_size; lane++) results[lane] = to_word<T>(value(lane));
        Word<T> *target = lanes<T>(slot);
        const Mask mask = active;
        if (mask != all_lanes)
            for (unsigned lane = 0; lane < warp_size; lane++)
                results[lane] = mask & lane_bit[lane] ? results[lane] : target[lane];
        std::memcpy(target, results, sizeof results);
    }

    // The active lanes for which `test(lane)` holds.
    template <class Test> Mask where(Test test) const {
        Mask mask = 0;
        for (unsigned lane = 0; lane < warp_size; lane++)
            mask |= lane_bit[lane] & -static_cast<Mask>(test(lane));
        return mask & active;
    }

    Mask where_true(Slot predicate) const {
        return where([truth = lanes<bool>(predicate)](unsigned lane) { return truth[lane] != 0; });
    }

    void start(unsigned thread, Mask present);

    // Runs until all lanes have ended, or have reached the barrier that it returns.
    const Instruction *run();

  private:
    void park(const Instruction *at, Mask mask, bool waits);
    const Instruction *resume(const Instruction *&meeting);
    bool run_collective(const Instruction &instruction);
    [[noreturn]] void report_divergence();
};

} // namespace standin
