#include "machine/history.hpp"

#include "error.hpp"

namespace standin {

uint32_t History::tick() {
    if (now_ > UINT32_MAX - 4 * period)
        fail(CUDA_ERROR_LAUNCH_TIMEOUT, "the launch is too long to check for races");
    return now_ += period;
}

void History::begin_launch() { launch_ = tick(); }

void History::end_launch() {
    for (const Split &split : splits_) *split.whole = {};
    splits_.clear();
}

void History::split(Stamps &stamps) {
    splits_.push_back({&stamps, {}});
    splits_.back().bytes.fill(stamps);
    stamps = {is_split, static_cast<uint32_t>(splits_.size() - 1)};
}

void History::report(uint32_t earlier, const char *verb) const {
    constexpr CUresult code = CUDA_ERROR_LAUNCH_FAILED;
    if (earlier == launch_) fail(code, "a race: the launch both writes this and reads it with .nc");
    const char *other = earlier < block_ ? "block" : earlier < warp_ ? "warp" : "lane";
    fail(code, "a race: another ", other, " ", verb, " this, and nothing orders the two");
}

} // namespace standin
