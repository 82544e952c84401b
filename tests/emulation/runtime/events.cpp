// Events, for timing. They cannot be captured.
#include "device.hpp"
#include "streams.hpp"

#include <atomic>
#include <chrono>

using namespace emulation;
using Clock = std::chrono::steady_clock;

struct CUevent_st {
    Queue::Point point{};
    // Null until recorded, and zero until reached. Shared with the task, which may outlive this.
    std::shared_ptr<std::atomic<Clock::duration>> time;
};

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    if (!event) return fail(cudaErrorInvalidResourceHandle);
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    event->time = std::make_shared<std::atomic<Clock::duration>>(Clock::duration::zero());
    const Task stamp = [time = event->time] { *time = Clock::now().time_since_epoch(); };
    return submit(stream, stamp, &event->point);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    counters.waits++;
    if (const cudaError_t error = refuse_during_capture()) return error;
    if (event->point.queue) Queue::run_until(event->point);
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    if (!start->time || !end->time) return fail(cudaErrorInvalidResourceHandle);
    const Clock::duration from = *start->time, to = *end->time;
    if (from.count() == 0 || to.count() == 0) return cudaErrorNotReady;
    *milliseconds = std::chrono::duration<float, std::milli>(to - from).count();
    return cudaSuccess;
}
