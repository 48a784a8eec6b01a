// Runs a group's collectives one at a time, in the order in which they were asked for. A blocking one runs on
// its caller's thread. The others wait in a queue for the engine's own threads, or for a caller that needs them. After
// a Disagreement every collective throws it, so that one which nobody waits for cannot go unnoticed.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>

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
                     std::function<void(const std::exception_ptr&)> then);
  // Runs what is still queued, up to that ticket, unless another thread is at work. Waiting for that one could mean
  // waiting for a later collective.
  void help(std::uint64_t ticket);

  // Fails what is under way, on this node's other members too.
  void abort();
  // Runs what is queued, then frees the hierarchy and ends the threads.
  void close();

 private:
  struct Task {
    std::uint64_t ticket;
    std::function<void(HierarchicalCollectives&)> steps;
    std::function<void(const std::exception_ptr&)> then;
  };

  template <class Steps>
  void perform(WaitObserver* observer, const Steps& steps) {
    if (!hierarchy_) throw std::runtime_error("the group has been shut down");
    if (disagreement_) throw Disagreement(*disagreement_);
    hierarchy_->wait_policy = {timeout_.load(std::memory_order_relaxed), observer};
    try {
      steps(*hierarchy_);
    } catch (const Disagreement& disagreement) {
      disagreement_.emplace(disagreement).is_earlier = true;
      throw;
    }
  }
  void drain(std::uint64_t ticket);
  bool run_oldest(std::uint64_t ticket, std::unique_lock<std::mutex> turn);
  void serve();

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
