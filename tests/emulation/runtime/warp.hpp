#pragma once

#include <functional>

namespace emulation {

constexpr unsigned warp_size = 32;

// Runs `body` as the 32 threads from `first_thread` of the block that blockIdx and blockDim name.
// Between collectives the lanes run one after another, in an order that `scramble` picks.
void run_warp(const std::function<void()> &body, unsigned first_thread, unsigned scramble);

} // namespace emulation
