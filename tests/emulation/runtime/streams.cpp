#include "streams.hpp"

#include "device.hpp"

#include <list>
#include <mutex>
#include <thread>

using namespace emulation;

namespace {

// A real queue is finite too: the host blocks when it is this far ahead.
constexpr uint64_t queue_depth = 1024;
constexpr unsigned queries_that_make_a_wait = 1000;

struct Capture {
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    bool spoiled;
    CUgraph_st graph;
};

} // namespace

struct CUstream_st {
    enum Kind { legacy, blocking, non_blocking };

    CUstream_st(int owner, Kind of_kind) : device(owner), kind(of_kind) {}

    int device;
    Kind kind;
    std::shared_ptr<Queue> queue = std::make_shared<Queue>();
    std::optional<Capture> capture;
    unsigned queries = 0;
    bool destroyed = false; // it stays until its work has run
};

namespace {

using Stream = CUstream_st;

std::mutex mutex; // guards streams(); never held while work runs

std::list<Stream> &streams() {
    static std::list<Stream> all = [] {
        std::list<Stream> legacy;
        for (int device = 0; device < device_count; device++)
            legacy.emplace_back(device, Stream::legacy);
        return legacy;
    }();
    return all;
}

Stream *find(cudaStream_t handle) {
    for (Stream &stream : streams())
        if (handle ? &stream == handle && !stream.destroyed
                   : stream.kind == Stream::legacy && stream.device == current_device())
            return &stream;
    return nullptr;
}

bool wait_for_each_other(const Stream &a, const Stream &b) {
    return a.device == b.device && a.kind != b.kind && a.kind != Stream::non_blocking &&
           b.kind != Stream::non_blocking;
}

// The capturing stream, if any, that new work on `stream` would have to wait for.
Stream *capture_in_the_way(const Stream &stream) {
    for (Stream &other : streams())
        if (other.capture && wait_for_each_other(stream, other)) return &other;
    return nullptr;
}

std::vector<Queue::Point> implicit_dependencies(const Stream &stream) {
    std::vector<Queue::Point> after;
    for (Stream &other : streams())
        if (wait_for_each_other(stream, other)) after.push_back(other.queue->end());
    return after;
}

cudaError_t spoil(Capture &capture, cudaError_t error) {
    capture.spoiled = true;
    return fail(error);
}

bool forbids_waiting(const Capture &capture) {
    return capture.mode == cudaStreamCaptureModeGlobal ||
           (capture.mode == cudaStreamCaptureModeThreadLocal &&
            capture.thread == std::this_thread::get_id());
}

// Calls `use` with the stream, under the lock.
template <class Use> cudaError_t with_stream(cudaStream_t handle, Use use) {
    const std::lock_guard lock(mutex);
    Stream *stream = find(handle);
    return stream ? use(*stream) : fail(cudaErrorInvalidResourceHandle);
}

} // namespace

namespace emulation {

std::optional<int> device_of(cudaStream_t handle) {
    const std::lock_guard lock(mutex);
    const Stream *stream = find(handle);
    return stream ? std::optional(stream->device) : std::nullopt;
}

cudaError_t submit(cudaStream_t handle, Task task, Queue::Point *end) {
    Queue::Point queued{};
    const cudaError_t error = with_stream(handle, [&](Stream &stream) {
        if (Stream *other = capture_in_the_way(stream))
            return spoil(*other->capture, cudaErrorStreamCaptureImplicit);
        if (!stream.capture) {
            stream.queries = 0;
            queued = stream.queue->push(std::move(task), implicit_dependencies(stream));
            return cudaSuccess;
        }
        if (end) return spoil(*stream.capture, cudaErrorStreamCaptureUnsupported);
        if (stream.capture->spoiled) return fail(cudaErrorStreamCaptureInvalidated);
        stream.capture->graph.tasks.push_back(std::move(task));
        return cudaSuccess;
    });
    if (queued.count > queue_depth) Queue::run_until({queued.queue, queued.count - queue_depth});
    if (end) *end = queued;
    return error;
}

cudaError_t refuse_during_capture() {
    const std::lock_guard lock(mutex);
    for (Stream &stream : streams())
        if (stream.capture && forbids_waiting(*stream.capture))
            return spoil(*stream.capture, cudaErrorStreamCaptureUnsupported);
    return cudaSuccess;
}

void wait_for_device(int device) {
    counters.waits++;
    std::vector<Queue::Point> ends;
    {
        const std::lock_guard lock(mutex);
        for (Stream &stream : streams())
            if (stream.device == device) ends.push_back(stream.queue->end());
    }
    // Newest stream first, so that work which wrongly counts on an older stream runs too early.
    for (auto end = ends.rbegin(); end != ends.rend(); ++end) Queue::run_until(*end);
}

} // namespace emulation

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    if (flags > cudaStreamNonBlocking) return fail(cudaErrorInvalidValue);
    const std::lock_guard lock(mutex);
    streams().remove_if([](const Stream &old) { return old.destroyed && old.queue->idle(); });
    *stream =
        &streams().emplace_back(current_device(), flags ? Stream::non_blocking : Stream::blocking);
    return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    return with_stream(stream, [](Stream &found) {
        if (found.kind == Stream::legacy) return fail(cudaErrorInvalidResourceHandle);
        found.destroyed = true;
        found.capture.reset();
        return cudaSuccess;
    });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    counters.waits++;
    if (const cudaError_t error = refuse_during_capture()) return error;
    Queue::Point end{};
    if (const cudaError_t error = submit(
            stream, [] {}, &end))
        return error;
    Queue::run_until(end);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    {
        const std::lock_guard lock(mutex);
        for (Stream &stream : streams())
            if (stream.capture && stream.device == current_device())
                return spoil(*stream.capture, cudaErrorStreamCaptureUnsupported);
    }
    wait_for_device(current_device());
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    bool polling = false;
    const cudaError_t error = with_stream(stream, [&](Stream &found) {
        if (found.capture) return spoil(*found.capture, cudaErrorStreamCaptureUnsupported);
        if (found.queue->idle()) return cudaSuccess;
        polling = ++found.queries >= queries_that_make_a_wait;
        return cudaErrorNotReady;
    });
    return polling ? cudaStreamSynchronize(stream) : error;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    return submit(stream, [=] { function(data); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return with_stream(stream, [&](Stream &found) {
        if (found.kind == Stream::legacy) return fail(cudaErrorStreamCaptureUnsupported);
        if (found.capture) return fail(cudaErrorIllegalState);
        found.capture = Capture{mode, std::this_thread::get_id(), false, {}};
        return cudaSuccess;
    });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    return with_stream(stream, [&](Stream &found) {
        if (!found.capture) return fail(cudaErrorIllegalState);
        *graph = found.capture->spoiled ? nullptr : new CUgraph_st(std::move(found.capture->graph));
        found.capture.reset();
        return *graph ? cudaSuccess : fail(cudaErrorStreamCaptureInvalidated);
    });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    return with_stream(stream, [&](Stream &found) {
        if (capture_in_the_way(found)) return fail(cudaErrorStreamCaptureImplicit);
        *status = !found.capture           ? cudaStreamCaptureStatusNone
                  : found.capture->spoiled ? cudaStreamCaptureStatusInvalidated
                                           : cudaStreamCaptureStatusActive;
        return cudaSuccess;
    });
}
