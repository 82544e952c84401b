// Work in order, with dependencies on other queues. There is no worker: whoever waits runs it.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

namespace emulation {

using Task = std::function<void()>;

// Every call is thread-safe, and no lock is held while a task runs.
class Queue : public std::enable_shared_from_this<Queue> {
  public:
    // The moment when the first `count` tasks of a queue have run.
    struct Point {
        std::shared_ptr<Queue> queue;
        uint64_t count;
    };

    Point end();
    bool idle();
    Point push(Task task, std::vector<Point> after);
    static void run_until(const Point &point);

  private:
    struct Entry {
        Task task;
        std::vector<Point> after;
    };
    std::deque<Entry> entries_;
    uint64_t pushed_ = 0, finished_ = 0;
    bool running_ = false;
};

} // namespace emulation
