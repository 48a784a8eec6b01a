#include "runtime/training/data/prefetcher.hpp"

#include <ATen/Parallel.h>

#include <utility>

namespace idist::detail {

Prefetcher::Prefetcher(std::vector<Producer> producers) : ready_(producers.size()) {
  for (std::size_t worker = 0; worker < producers.size(); ++worker) {
    threads_.emplace_back(std::bind_front(&Prefetcher::work, this), worker, std::move(producers[worker]));
  }
}

Prefetcher::~Prefetcher() {
  for (std::jthread& thread : threads_) thread.request_stop();
}

void Prefetcher::work(const std::stop_token& stop, std::size_t worker, const Producer& produce) {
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

ErasedBatch Prefetcher::next() {
  std::unique_lock lock(mutex_);
  auto& queue = ready_[taken_++ % ready_.size()];
  changed_.wait(lock, [&] { return !queue.empty(); });
  Outcome outcome = std::move(queue.front());
  queue.pop_front();
  changed_.notify_all();
  if (const auto* failure = std::get_if<std::exception_ptr>(&outcome)) std::rethrow_exception(*failure);
  return std::get<ErasedBatch>(std::move(outcome));
}

}  // namespace idist::detail
