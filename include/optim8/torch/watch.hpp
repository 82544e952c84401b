// Tells of a run that has stopped learning, at growing intervals and without waiting for a device.
#ifndef OPTIM8_TORCH_WATCH_HPP
#define OPTIM8_TORCH_WATCH_HPP

#include <optim8/torch/device.hpp>

#include <c10/core/Event.h>

#include <utility>

namespace optim8::optim::detail {

// Follows one device's step state.
class Watch {
  public:
    explicit Watch(const o8_step_state &start = {}) : last_(start) {}

    // On a GPU the counts arrive by a copy that nothing waits for, so a warning is a little late.
    void after_step(const at::Tensor &step_state) {
        steps_++;
        if (step_state.is_cpu())
            return review(read_as<o8_step_state>(step_state), std::exchange(steps_, 0));
        const c10::Stream stream =
            c10::impl::VirtualGuardImpl(at::kCUDA).getStream(step_state.device());
        if (stream.is_capturing() || (copied_ && !copied_->query())) return;
        if (!copy_.defined())
            copy_ = at::empty({sizeof(o8_step_state)}, at::dtype(at::kByte).pinned_memory(true));
        const o8_step_state arrived = copied_ ? read_as<o8_step_state>(copy_) : last_;
        const int64_t steps = std::exchange(steps_in_copy_, std::exchange(steps_, 0));
        copy_.copy_(step_state, /*non_blocking=*/true);
        copied_.emplace(at::kCUDA).record(stream);
        review(arrived, steps);
    }

  private:
    // A dynamic loss scale skips a few steps in a row as it settles.
    static constexpr int64_t usual_skips = 32, growth = 4;

    struct Tally {
        int64_t count, due;

        bool add(int64_t more) {
            count += more;
            if (count < due) return false;
            due = growth * count;
            return true;
        }
    };

    // `now` is `steps` steps after the last one.
    void review(const o8_step_state &now, int64_t steps) {
        const o8_step_state before = std::exchange(last_, now);
        if (now.skipped_steps - before.skipped_steps < steps) {
            skips_ = {0, usual_skips};
        } else if (skips_.add(steps)) {
            TORCH_WARN("optim8: the last ", skips_.count,
                       " steps were all skipped, so nothing is being "
                       "learned. Look for gradients that are NaN or infinite.");
        }
        if (now.nonfinite == before.nonfinite || !damaged_.add(steps)) return;
        TORCH_WARN("optim8: weights whose gradients were NaN, infinite or huge were left out of ",
                   damaged_.count, " of the steps so far, ", now.nonfinite, " times in all.");
    }

    o8_step_state last_;
    Tally skips_{0, usual_skips}, damaged_{0, 1};
    int64_t steps_ = 0, steps_in_copy_ = 0;
    at::Tensor copy_;
    std::optional<c10::Event> copied_;
};

} // namespace optim8::optim::detail

#endif
