// One device's o8_step_state, which is watched for a run that has stopped learning.
#ifndef OPTIM8_TORCH_STEP_STATE_HPP
#define OPTIM8_TORCH_STEP_STATE_HPP

#include <optim8/torch/device.hpp>

#include <c10/core/Event.h>
#include <torch/version.h>

#include <utility>

namespace optim8::optim::detail {

class StepState {
  public:
    StepState(const o8_step_state &start, at::Device device) : bytes(bytes_of(start, device)) {
        alarm_.seen = start;
    }

    at::Tensor bytes;

    // On a GPU the counts arrive by a copy that nothing waits for, so a warning is a little late.
    void after_step() {
        steps_++;
        if (bytes.is_cpu()) return warn(read_as<o8_step_state>(bytes), std::exchange(steps_, 0));
            // An older LibTorch cannot tell a graph's capture, which asking an event would break.
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 12
        const c10::Stream stream = current_stream(bytes.device());
        if (stream.is_capturing() || (copied_ && !copied_->query())) return;
        if (!copy_.defined())
            copy_ = at::empty(bytes.sizes(), at::dtype(at::kByte).pinned_memory(true));
        const o8_step_state arrived = copied_ ? read_as<o8_step_state>(copy_) : alarm_.seen;
        const int64_t steps = std::exchange(steps_in_copy_, std::exchange(steps_, 0));
        copy_.copy_(bytes, /*non_blocking=*/true);
        copied_.emplace(at::kCUDA).record(stream);
        warn(arrived, steps);
#endif
    }

  private:
    void warn(const o8_step_state &now, int64_t steps) {
        const char *text = o8_alarm_update(&alarm_, &now, steps);
        if (!text) return;
        TORCH_WARN("optim8: ", text);
    }

    o8_alarm alarm_{};
    int64_t steps_ = 0, steps_in_copy_ = 0;
    at::Tensor copy_;
    std::optional<c10::Event> copied_;
};

} // namespace optim8::optim::detail

#endif
