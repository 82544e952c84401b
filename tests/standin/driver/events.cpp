#include "driver/streams.hpp"

#include <chrono>

using namespace standin;

struct CUevent_st {
    const Context *context;
    bool is_timed;
    std::optional<Point> point{};
    std::chrono::steady_clock::time_point time{};
    bool is_destroyed = false;
};

namespace {

CUevent_st &find_event(CUevent handle) { return find_handle(every<CUevent_st>(), handle); }

Stream &uncaptured(CUstream handle) {
    Stream &stream = find_stream(handle);
    if (stream.capture) fail(CUDA_ERROR_NOT_SUPPORTED, "events cannot be captured");
    return stream;
}

std::chrono::steady_clock::time_point time_of(const CUevent_st &event) {
    if (!event.is_timed || !event.point) fail(CUDA_ERROR_INVALID_HANDLE);
    require(event.point->stream->done >= event.point->count, CUDA_ERROR_NOT_READY);
    return event.time;
}

} // namespace

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags) {
    return DRIVER_CALL({
        require(phEvent && !(Flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)));
        *phEvent = &every<CUevent_st>().emplace_back(
            CUevent_st{&current_context(), !(Flags & CU_EVENT_DISABLE_TIMING)});
    });
}

CUresult cuEventDestroy(CUevent hEvent) {
    return DRIVER_CALL(find_event(hEvent).is_destroyed = true);
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream) {
    return DRIVER_CALL({
        CUevent_st &event = find_event(hEvent);
        Stream &stream = uncaptured(hStream);
        require(event.context == &stream.context, CUDA_ERROR_INVALID_HANDLE);
        submit(stream, [&event] { event.time = std::chrono::steady_clock::now(); });
        event.point = stream.end();
    });
}

CUresult cuEventSynchronize(CUevent hEvent) {
    return DRIVER_CALL({
        refuse_during_capture();
        if (const auto point = find_event(hEvent).point) wait_for(*point);
    });
}

CUresult cuEventQuery(CUevent hEvent) {
    return DRIVER_CALL(if (const auto point = find_event(hEvent).point) query(*point));
}

CUresult cuStreamWaitEvent(CUstream hStream, CUevent hEvent, unsigned Flags) {
    return DRIVER_CALL({
        require(Flags == 0);
        Stream &stream = uncaptured(hStream);
        if (const auto point = find_event(hEvent).point) submit(stream, [] {}, {*point});
    });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    using Milliseconds = std::chrono::duration<float, std::milli>;
    return DRIVER_CALL(
        required(milliseconds) =
            Milliseconds(time_of(find_event(end)) - time_of(find_event(start))).count());
}
