// Threads that make batches ahead of their use.
#pragma once

#include <ATen/Parallel.h>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <exception>
#include <functional>
#include <idist/training/detail/loader_core.hpp>
#include <mutex>
#include <stop_token>
#include <thread>
#include <variant>
#include <vector>

namespace idist::detail {

// Batch k comes from thread k modulo their number, so the order never depends on timing.
class Prefetcher {
 public:
  // Makes the batch with this number, or a null one if there is none.
  using Producer = std::function<ErasedBatch(std::size_t)>;

  // One thread per producer.
  explicit Prefetcher(std::vector<Producer> producers) : ready_(producers.size()) {
    for (std::size_t worker = 0; worker < producers.size(); ++worker) {
      threads_.emplace_back(std::bind_front(&Prefetcher::work, this), worker, std::move(producers[worker]));
    }
  }
  // Waits for the batches that are being made.
  ~Prefetcher() {
    for (std::jthread& thread : threads_) thread.request_stop();
  }

  // Returns the next batch, or throws what making it threw. Not to be called after a null batch or an exception.
  ErasedBatch next() {
    std::unique_lock lock(mutex_);
    auto& queue = ready_[taken_++ % ready_.size()];
    changed_.wait(lock, [&] { return !queue.empty(); });
    Outcome outcome = std::move(queue.front());
    queue.pop_front();
    changed_.notify_all();
    if (const auto* failure = std::get_if<std::exception_ptr>(&outcome)) std::rethrow_exception(*failure);
    return std::get<ErasedBatch>(std::move(outcome));
  }

 private:
  static constexpr std::size_t batches_ahead_per_thread = 2;
  using Outcome = std::variant<ErasedBatch, std::exception_ptr>;

  void work(const std::stop_token& stop, std::size_t worker, const Producer& produce) {
    at::init_num_threads();
    for (std::size_t number = worker;; number += ready_.size()) {
      {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, stop, [&] { return ready_[worker].size() < batches_ahead_per_thread; });
        if (stop.stop_requested()) return;
      }
      Outcome outcome;
      bool last = true;
      try {
        last = !outcome.emplace<ErasedBatch>(produce(number)).value;
      } catch (...) {
        outcome = std::current_exception();
      }
      const std::scoped_lock lock(mutex_);
      ready_[worker].push_back(std::move(outcome));
      changed_.notify_all();
      if (last) return;
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<std::deque<Outcome>> ready_;
  std::size_t taken_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace idist::detail
