#include "instructions/instructions.hpp"

#include "machine/work.hpp"

namespace standin {

namespace {

void exit_lanes(Statement &s) {
    s.expect_operands(0);
    s.builder.emit(Flow::exit, {});
}

void trap(Statement &s) {
    s.expect_operands(0);
    s.builder.emit(
        [](Warp &warp, const Instruction &) {
            warp.current_lane = first_lane(warp.active);
            fail(CUDA_ERROR_LAUNCH_FAILED, "the kernel trapped");
        },
        {});
}

template <uint64_t o8_standin_work::*count> void count_lanes(Warp &warp, const Instruction &) {
    work.*count += __builtin_popcount(warp.active);
}

void count_if_slow(Statement &s) {
    const bool only_moves = s.name == "ld" || s.name == "st" || s.name == "mov" || s.name == "selp";
    if (s.has_any({"f64"}) && !only_moves)
        s.builder.emit(count_lanes<&o8_standin_work::fp64_instructions>, {});
    else if (s.has_any({"f32"}) && (s.name == "div" || s.name == "sqrt"))
        s.builder.emit(count_lanes<&o8_standin_work::roots_and_quotients>, {});
}

} // namespace

void decode_instruction(Statement &s) {
    count_if_slow(s);
    if (!(decode_bits(s) || decode_float(s) || decode_integer(s) || decode_comparison(s) ||
          decode_conversion(s) || decode_access(s) || decode_collective(s) ||
          decode_among(s, {{"exit", exit_lanes}, {"trap", trap}})))
        refuse_ptx("unknown instruction ", s.name);
    s.finish();
}

} // namespace standin
