// Threads that make batches ahead of their use.
#pragma once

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
  explicit Prefetcher(std::vector<Producer> producers);
  // Waits for the batches that are being made.
  ~Prefetcher();

  // Returns the next batch, or throws what making it threw. Not to be called after a null batch or an exception.
  ErasedBatch next();

 private:
  static constexpr std::size_t batches_ahead_per_thread = 2;
  using Outcome = std::variant<ErasedBatch, std::exception_ptr>;

  void work(const std::stop_token& stop, std::size_t worker, const Producer& produce);

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<std::deque<Outcome>> ready_;
  std::size_t taken_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace idist::detail
