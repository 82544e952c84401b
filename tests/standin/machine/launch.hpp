#pragma once

#include "machine/memory.hpp"
#include "machine/program.hpp"

namespace standin {

struct Launch {
    Extent blocks, threads;
    uint32_t dynamic_shared_bytes;
    std::vector<uint8_t> arguments;
    const void *context; // whose memory it may use
};

// Runs the blocks, and the warps of each, in a scrambled order that is the same in every process.
void run(Program &program, Launch launch, Memory &memory);

} // namespace standin
