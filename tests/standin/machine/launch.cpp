#include "machine/launch.hpp"

#include "error.hpp"
#include "machine/warp.hpp"

#include <algorithm>
#include <cfenv>
#include <numeric>

namespace standin {

namespace {

uint64_t volume(const Extent &extent) { return uint64_t{extent[0]} * extent[1] * extent[2]; }

uint32_t coordinate(uint64_t index, const Extent &extent, unsigned axis) {
    for (unsigned i = 0; i < axis; i++) index /= extent[i];
    return index % extent[axis];
}

std::vector<uint64_t> scrambled(uint64_t count, Grid &grid) {
    std::vector<uint64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (uint64_t i = count; i > 1; i--) std::swap(order[i - 1], order[grid.draw() % i]);
    return order;
}

class Runner {
  public:
    Runner(Program &program, Launch &launch, Memory &memory, uint64_t seed)
        : launch_(launch),
          grid_{program, memory, memory.history(), launch.context, launch.arguments.data(),
                {},      seed} {
        // Without barriers each warp ends before the next begins, and they can share registers.
        const uint64_t count = (volume(launch.threads) + warp_size - 1) / warp_size;
        if (program.has_barrier) own_registers_.assign(count, program.registers);
        for (uint64_t i = 0; i < count; i++) {
            Row *registers = (program.has_barrier ? own_registers_[i] : program.registers).data();
            warps_.push_back({grid_, registers, {}, 0, 0, 0, {}});
        }
        grid_.shared.resize(program.variables.size());
        for (size_t i = 0; i < program.variables.size(); i++) {
            const Variable &variable = program.variables[i];
            if (variable.space != Space::shared) continue;
            grid_.shared[i] = std::make_unique<Region>(
                Region::shared, variable.size ? variable.size : launch.dynamic_shared_bytes,
                nullptr);
            grid_.shared[i]->base = Variable::address_of(i);
        }
        std::fegetenv(&host_environment_);
        std::fesetenv(FE_DFL_ENV);
        grid_.history.begin_launch();
    }
    Runner(const Runner &) = delete;
    Runner &operator=(const Runner &) = delete;
    ~Runner() {
        grid_.history.end_launch();
        std::fesetenv(&host_environment_);
    }

    void run() {
        for (const uint64_t block : scrambled(volume(launch_.blocks), grid_)) run_block(block);
    }

  private:
    uint32_t value_of(const SpecialRegister &special, uint64_t block, unsigned thread) const {
        switch (special.kind) {
        case SpecialRegister::tid: return coordinate(thread, launch_.threads, special.axis);
        case SpecialRegister::ntid: return launch_.threads[special.axis];
        case SpecialRegister::ctaid: return coordinate(block, launch_.blocks, special.axis);
        case SpecialRegister::nctaid: return launch_.blocks[special.axis];
        default: return thread % warp_size;
        }
    }

    void start(Warp &warp, uint64_t block, unsigned first_thread) const {
        const uint64_t left = volume(launch_.threads) - first_thread;
        warp.start(first_thread, left < warp_size ? (1U << left) - 1 : all_lanes);
        for (const SpecialRegister &special : grid_.program.special_registers)
            for (unsigned lane = 0; lane < warp_size; lane++)
                warp.lanes<uint32_t>(special.slot)[lane] =
                    value_of(special, block, first_thread + lane);
    }

    // Returns the barrier that the warp reached, which must be `others` if they have reached one.
    const Instruction *advance(Warp &warp, uint64_t block, const Instruction *others) const try {
        const Instruction *barrier = warp.run();
        if (barrier && others && barrier != others)
            fail(CUDA_ERROR_ILLEGAL_INSTRUCTION, "divergence: another warp is at another barrier");
        return barrier ? barrier : others;
    } catch (const Error &error) {
        const Program &program = grid_.program;
        fail(error.code, error.what(), "\n  in ", program.name, ", block ", block, ", thread ",
             warp.first_thread + warp.current_lane, ", at `",
             program.source[warp.current - program.code.data()], "`");
    }

    void run_block(uint64_t block) {
        for (const std::unique_ptr<Region> &shared : grid_.shared) {
            if (!shared) continue;
            shared->set_written(shared->base, shared->size, false);
            shared->clear_stamps();
        }
        grid_.history.begin_block();
        for (bool begins = true;; begins = false) {
            const Instruction *barrier = nullptr;
            for (const uint64_t index : scrambled(warps_.size(), grid_)) {
                if (begins) start(warps_[index], block, index * warp_size);
                barrier = advance(warps_[index], block, barrier);
            }
            if (!barrier) return;
            grid_.history.pass_barrier();
        }
    }

    const Launch &launch_;
    Grid grid_;
    std::vector<std::vector<Row>> own_registers_;
    std::vector<Warp> warps_;
    std::fenv_t host_environment_{};
};

} // namespace

void run(Program &program, Launch launch, Memory &memory) {
    static uint64_t launches;
    Runner(program, launch, memory, ++launches).run();
}

} // namespace standin
