// A warp is 32 fibers in a ring. Each runs to its next collective and hands over to the next, and
// the last one publishes what all have offered. Leaving the kernel counts as a collective too,
// which is how a lane that leaves early is caught.
#include "warp.hpp"

#include "fiber.hpp"

#include <warp.cuh>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace emulation {
namespace {

enum class Collective { exit, max, min, broadcast, shift_down };
constexpr const char *collective_names[] = {"the kernel's end", "o8_warp_max", "o8_warp_min",
                                            "o8_warp_broadcast", "o8_warp_shift_down"};

using Values = std::array<uint64_t, warp_size>;

class Warp {
  public:
    static Warp &of_this_thread() {
        static thread_local Warp warp;
        return warp;
    }

    void run(const std::function<void()> &body, unsigned first_thread, unsigned scramble) {
        body_ = &body;
        first_thread_ = first_thread;
        scramble_ = scramble % warp_size;
        give_turn(host_, 0);
    }

    unsigned lane() const { return turn_ ^ scramble_; }

    // Returns, by lane, what every lane has offered. It lasts until this lane's next collective.
    const Values &meet(Collective collective, uint64_t value) {
        if (turn_ == 0) expected_ = collective;
        if (collective != expected_) abort_on_divergence(collective);
        offered_[lane()] = value;
        Fiber &self = fibers_[turn_];
        if (turn_ + 1 < warp_size) {
            give_turn(self, turn_ + 1);
        } else if (collective == Collective::exit) {
            self.switch_to(host_);
        } else {
            published_ = offered_;
            give_turn(self, 0);
        }
        return published_;
    }

  private:
    Warp() {
        for (unsigned turn = 0; turn < warp_size; turn++) fibers_[turn].start(serve, turn);
    }

    [[noreturn]] static void serve() {
        for (Warp &warp = of_this_thread();;) {
            if (threadIdx.x < blockDim.x) (*warp.body_)();
            warp.meet(Collective::exit, 0);
        }
    }

    void give_turn(Fiber &self, unsigned turn) {
        turn_ = turn;
        threadIdx.x = first_thread_ + lane();
        self.switch_to(fibers_[turn]);
    }

    [[noreturn]] void abort_on_divergence(Collective reached) const {
        std::fprintf(
            stderr, "CUDA emulation: in block %u, thread %u is at %s but thread %u at %s\n",
            blockIdx.x, first_thread_ + scramble_, collective_names[static_cast<int>(expected_)],
            threadIdx.x, collective_names[static_cast<int>(reached)]);
        std::abort();
    }

    Fiber host_;
    Fiber fibers_[warp_size];
    const std::function<void()> *body_ = nullptr;
    unsigned first_thread_ = 0, scramble_ = 0, turn_ = 0;
    Collective expected_ = Collective::exit;
    Values offered_{}, published_{};
};

template <class Find> uint32_t reduce(Collective collective, uint32_t value, Find find) {
    Warp &warp = Warp::of_this_thread();
    const Values &values = warp.meet(collective, value);
    if (warp.lane() != 0) return (value + warp.lane()) * 0x9E3779B1u;
    return static_cast<uint32_t>(*find(values.begin(), values.end()));
}

} // namespace

void run_warp(const std::function<void()> &body, unsigned first_thread, unsigned scramble) {
    Warp::of_this_thread().run(body, first_thread, scramble);
}

} // namespace emulation

using namespace emulation;

uint32_t o8_warp_max(uint32_t value) {
    return reduce(Collective::max, value, [](auto... all) { return std::max_element(all...); });
}

uint32_t o8_warp_min(uint32_t value) {
    return reduce(Collective::min, value, [](auto... all) { return std::min_element(all...); });
}

uint32_t o8_warp_broadcast(uint32_t value) {
    return static_cast<uint32_t>(Warp::of_this_thread().meet(Collective::broadcast, value)[0]);
}

double o8_warp_shift_down(double value, int distance) {
    Warp &warp = Warp::of_this_thread();
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    const Values &values = warp.meet(Collective::shift_down, bits);
    // The instruction reads five bits of the distance.
    const unsigned source = warp.lane() + static_cast<unsigned>(distance) % warp_size;
    if (source < warp_size) std::memcpy(&value, &values[source], sizeof value);
    return value;
}
