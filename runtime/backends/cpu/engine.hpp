// Runs a group's collectives one at a time, in the order in which they were asked for. A blocking one runs on
// its caller's thread. The others wait in a queue for the engine's own threads, or for a caller that needs them. After
// a Disagreement every collective throws it, so that one which nobody waits for cannot go unnoticed.
#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "runtime/backends/cpu/hierarchical_collectives.hpp"

namespace idist::detail::shm {

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  // With more in the queue, post() runs the oldest itself.
  static constexpr std::size_t max_queued = 65536;

  explicit Engine(std::unique_ptr<HierarchicalCollectives> hierarchy)
      : spans_nodes_(hierarchy->spans_nodes()),
        timeout_(hierarchy->wait_policy.timeout),
        hierarchy_(std::move(hierarchy)) {}

  bool reduces(c10::ScalarType dtype, Op op) const { return HierarchicalCollectives::reduces(dtype, op, spans_nodes_); }
  std::chrono::milliseconds timeout() const { return timeout_.load(std::memory_order_relaxed); }
  void set_timeout(std::chrono::milliseconds timeout) { timeout_ = timeout; }

  template <class Steps>
  void run(WaitObserver* observer, const Steps& steps) {
    std::unique_lock turn(turn_, std::defer_lock);
    if (queued_.load(std::memory_order_acquire) > 0 || !turn.try_lock()) {
      if (observer) observer->on_long_wait();
      drain(UINT64_MAX);
      turn.lock();
    }
    perform(observer, steps);
  }

  // `then` gets null or what `steps` threw, on any thread, and may use the engine. Returns a ticket for help().
  std::uint64_t post(std::function<void(HierarchicalCollectives&)> steps,
                     std::function<void(const std::exception_ptr&)> then) {
    while (queued_ >= max_queued) run_oldest(UINT64_MAX, std::unique_lock(turn_));
    std::unique_lock lock(mutex_);
    // Detached, since the last owner of a backend may be one of its callbacks, or hold a lock that they need.
    if (hierarchy_ && !has_threads_) {
      for (int count = 0; count < threads; ++count)
        std::thread([self = shared_from_this()] { self->serve(); }).detach();
      has_threads_ = true;
    }
    const std::uint64_t ticket = ++tickets_;
    queue_.push_back({ticket, std::move(steps), std::move(then)});
    queued_ = queue_.size();
    const bool is_closed = !hierarchy_;
    lock.unlock();
    if (is_in_callback || is_closed) {
      drain(ticket);
    } else {
      has_work_.notify_one();
    }
    return ticket;
  }

  // Runs what is still queued, up to that ticket, unless another thread is at work. Waiting for that one could mean
  // waiting for a later collective.
  void help(std::uint64_t ticket) {
    while (queued_ > 0 && run_oldest(ticket, std::unique_lock(turn_, std::try_to_lock))) continue;
  }

  // Fails what is under way, on the other members too.
  void abort() {
    const std::lock_guard lock(mutex_);
    if (hierarchy_) hierarchy_->give_up("it has left the group");
  }

  // Runs what is queued, then frees the hierarchy and ends the threads.
  void close() {
    drain(UINT64_MAX);
    std::unique_ptr<HierarchicalCollectives> hierarchy;
    {
      const std::scoped_lock both(turn_, mutex_);
      hierarchy = std::move(hierarchy_);
    }
    has_work_.notify_all();
  }

 private:
  // A future's callback may start a collective and wait for it, as some of DDP's hooks do. So its own thread runs it.
  static inline thread_local bool is_in_callback = false;
  // The second goes on with the queue while the first is in a callback, as Gloo's does.
  static constexpr int threads = 2;

  struct Task {
    std::uint64_t ticket;
    std::function<void(HierarchicalCollectives&)> steps;
    std::function<void(const std::exception_ptr&)> then;
  };

  template <class Steps>
  void perform(WaitObserver* observer, const Steps& steps) {
    if (!hierarchy_) throw std::runtime_error("the group has been shut down");
    if (disagreement_) throw Disagreement(*disagreement_);
    hierarchy_->wait_policy = {timeout(), observer};
    try {
      steps(*hierarchy_);
    } catch (const Disagreement& disagreement) {
      disagreement_.emplace(disagreement).is_earlier = true;
      throw;
    }
  }
  void drain(std::uint64_t ticket) {
    while (queued_ > 0 && run_oldest(ticket, std::unique_lock(turn_))) continue;
  }

  bool run_oldest(std::uint64_t ticket, std::unique_lock<std::mutex> turn) {
    if (!turn) return false;
    std::unique_lock lock(mutex_);
    if (queue_.empty() || queue_.front().ticket > ticket) return false;
    const Task task = std::move(queue_.front());
    queue_.pop_front();
    queued_ = queue_.size();
    lock.unlock();
    std::exception_ptr error;
    try {
      perform(nullptr, task.steps);
    } catch (...) {
      error = std::current_exception();
    }
    turn.unlock();
    const bool was_in_callback = std::exchange(is_in_callback, true);
    task.then(error);
    is_in_callback = was_in_callback;
    return true;
  }

  void serve() {
    ::pthread_setname_np(::pthread_self(), "idist-shm");
    while (true) {
      {
        std::unique_lock lock(mutex_);
        has_work_.wait(lock, [this] { return !queue_.empty() || !hierarchy_; });
        if (queue_.empty()) return;
      }
      run_oldest(UINT64_MAX, std::unique_lock(turn_));
    }
  }

  bool spans_nodes_;
  std::atomic<std::chrono::milliseconds> timeout_;

  // Held while the hierarchy works, and taken before a task leaves the queue, so that none overtakes another.
  std::mutex turn_;
  std::unique_ptr<HierarchicalCollectives> hierarchy_;  // Replacing it takes both mutexes.
  std::optional<Disagreement> disagreement_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<Task> queue_;
  std::atomic<std::size_t> queued_ = 0;  // The size of queue_, for run() to read without the mutex.
  std::uint64_t tickets_ = 0;
  bool has_threads_ = false;
};

}  // namespace idist::detail::shm
