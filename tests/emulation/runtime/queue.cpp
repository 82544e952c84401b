#include "queue.hpp"

#include <condition_variable>
#include <mutex>

namespace emulation {
namespace {

// One lock for all queues, since a dependency reads two of them.
std::mutex mutex;

std::condition_variable &task_finished() {
    static std::condition_variable instance;
    return instance;
}

} // namespace

Queue::Point Queue::end() {
    const std::lock_guard lock(mutex);
    return {shared_from_this(), pushed_};
}

bool Queue::idle() {
    const std::lock_guard lock(mutex);
    return finished_ == pushed_;
}

Queue::Point Queue::push(Task task, std::vector<Point> after) {
    const std::lock_guard lock(mutex);
    entries_.push_back({std::move(task), std::move(after)});
    return {shared_from_this(), ++pushed_};
}

void Queue::run_until(const Point &point) {
    std::unique_lock lock(mutex);
    for (std::vector<Point> goals{point}; !goals.empty();) {
        Queue &queue = *goals.back().queue;
        if (queue.finished_ >= goals.back().count) {
            goals.pop_back();
        } else if (queue.running_) {
            task_finished().wait(lock);
        } else if (std::vector<Point> &after = queue.entries_.front().after; !after.empty()) {
            // A dependency is dropped only once met, since other threads may look at it meanwhile.
            if (after.back().queue->finished_ >= after.back().count)
                after.pop_back();
            else
                goals.push_back(after.back());
        } else {
            const Task task = std::move(queue.entries_.front().task);
            queue.entries_.pop_front();
            queue.running_ = true;
            lock.unlock();
            task();
            lock.lock();
            queue.running_ = false;
            queue.finished_++;
            task_finished().notify_all();
        }
    }
}

} // namespace emulation
