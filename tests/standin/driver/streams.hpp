// Work is put off until something waits for it, and then only what that wait needs is run. A
// missing wait or dependency therefore always shows.
#pragma once

#include "driver/driver.hpp"

#include <deque>
#include <optional>
#include <thread>

namespace standin {

using Task = std::function<void()>;

// The moment when a stream has done `count` tasks.
struct Point {
    CUstream_st *stream;
    uint64_t count;
};

struct Capture {
    CUstreamCaptureMode mode;
    std::thread::id thread;
    bool is_spoiled;
    std::vector<Task> tasks;
};

} // namespace standin

struct CUstream_st {
    enum Kind { legacy, per_thread, blocking, non_blocking };
    struct Work {
        standin::Task task;
        std::vector<standin::Point> after;
    };

    standin::Context &context;
    Kind kind;
    std::thread::id thread = std::this_thread::get_id();
    std::deque<Work> queue{};
    uint64_t done = 0;
    bool is_running = false, is_destroyed = false;
    unsigned queries = 0;
    std::optional<standin::Capture> capture{};

    standin::Point end() { return {this, done + queue.size()}; }
};

namespace standin {

using Stream = CUstream_st;

// Also finds the default streams of the current context.
Stream &find_stream(CUstream handle);

// Queues or captures the task.
void submit(Stream &stream, Task task, std::vector<Point> after = {});

// These count as waits, and fail if a kernel has.
void wait_for(Point point);
void wait_for(Stream &stream);
void wait_for(Context &context);

// Fails with CUDA_ERROR_NOT_READY, until the caller has asked so often that it is waiting.
void query(Point point);

// For the calls that cuda.h calls potentially unsafe.
void refuse_during_capture();

void destroy_streams_of(const Context &context);

} // namespace standin
