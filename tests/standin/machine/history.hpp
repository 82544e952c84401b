// Finds conflicting accesses within a launch, whatever order they happened to run in.
//
// Blocks run one after another, and so do a block's warps between its barriers. Each access leaves
// a stamp in memory: a clock, which ticks at every such switch and at every collective, and the
// lane. A few readings of the clock then tell whether CUDA orders an earlier access before this
// one.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace standin {

enum class Use { read, read_noncoherent, write, atomic };

// The latest write to some memory, and the read that is hardest to order a write after.
struct Stamps {
    uint32_t write, read;
};

class History {
  public:
    static constexpr unsigned granule = 8; // bytes that share stamps until they are told apart
    static constexpr unsigned several_lanes = 32; // in place of a lane

    // The clock has to start again, after all stamps have been cleared.
    bool is_worn() const { return now_ > UINT32_MAX / 2; }

    void begin_launch();
    void end_launch();
    void begin_block() { block_ = barrier_ = tick(); }
    void pass_barrier() { barrier_ = tick(); }
    void begin_warp() { warp_ = reads_done_ = writes_done_ = tick(); }

    // Every collective waits for all lanes, so their reads are behind them. Only a barrier promises
    // that they see each other's writes.
    void pass_collective() { reads_done_ = tick(); }
    void pass_warp_barrier() { reads_done_ = writes_done_ = tick(); }

    // Records an access to `bytes` bytes of a granule, from its byte `first`.
    [[gnu::always_inline]] void record(Stamps &stamps, unsigned first, unsigned bytes, Use use,
                                       unsigned lane) {
        if (stamps.write != is_split) {
            if (bytes == granule) return record(stamps, use, lane);
            split(stamps);
        }
        Stamps *each = splits_[stamps.read].bytes.data() + first;
        const Stamps before = each[0]; // usually the other bytes' too
        record(each[0], use, lane);
        for (unsigned i = 1; i < bytes; i++) {
            if (each[i].write == before.write && each[i].read == before.read)
                each[i] = each[0];
            else
                record(each[i], use, lane);
        }
    }

  private:
    static constexpr uint32_t lane_bits = 63, by_atomic = 64, period = 128, is_split = UINT32_MAX;

    struct Split {
        Stamps *whole;
        std::array<Stamps, granule> bytes;
    };

    uint32_t tick();
    void split(Stamps &stamps);
    [[noreturn]] void report(uint32_t earlier, const char *verb) const;

    bool precedes(uint32_t stamp, unsigned lane, uint32_t done) const {
        if (stamp < launch_) return true;
        if (stamp < warp_) return stamp >= block_ && stamp < barrier_;
        return stamp < done || (stamp & lane_bits) == lane;
    }

    // Reads and atomics need no order among themselves. One stamp then has to stand for both.
    void merge(uint32_t &stamp, bool follows, unsigned lane, uint32_t flag) const {
        if (follows || stamp >= warp_) stamp = now_ + flag + (follows ? lane : several_lanes);
    }

    [[gnu::always_inline]] void record(Stamps &stamps, Use use, unsigned lane) const {
        const bool follows_write = precedes(stamps.write, lane, writes_done_);
        const bool follows_read = precedes(stamps.read, lane, reads_done_);
        if (!follows_write && !(use == Use::atomic && stamps.write & by_atomic))
            report(stamps.write, "wrote");
        if (use == Use::read) {
            merge(stamps.read, follows_read, lane, 0);
        } else if (use == Use::read_noncoherent) {
            if (stamps.write >= launch_) report(launch_, "wrote");
            stamps.read = launch_; // before the first block, so that nothing ever follows it
        } else {
            if (!follows_read) report(stamps.read, "read");
            merge(stamps.write, follows_write, lane, use == Use::atomic ? by_atomic : 0);
        }
    }

    uint32_t now_ = 0, launch_ = 0, block_ = 0, barrier_ = 0, warp_ = 0;
    uint32_t reads_done_ = 0, writes_done_ = 0;
    std::vector<Split> splits_;
};

} // namespace standin
