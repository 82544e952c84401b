#include "instructions/instructions.hpp"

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

} // namespace

void decode_instruction(Statement &s) {
    if (!(decode_bits(s) || decode_float(s) || decode_integer(s) || decode_comparison(s) ||
          decode_conversion(s) || decode_access(s) || decode_collective(s) ||
          decode_among(s, {{"exit", exit_lanes}, {"trap", trap}})))
        refuse_ptx("unknown instruction ", s.name);
    s.finish();
}

} // namespace standin
