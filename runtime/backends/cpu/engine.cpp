#include "runtime/backends/cpu/engine.hpp"

#include <pthread.h>

#include <thread>

namespace idist::detail::shm {
namespace {

// A future's callback may start a collective and wait for it, as some of DDP's hooks do. So its own thread runs it.
thread_local bool is_in_callback = false;
// The second goes on with the queue while the first is in a callback, as Gloo's does.
constexpr int threads = 2;

}  // namespace

std::uint64_t Engine::post(std::function<void(HierarchicalCollectives&)> steps,
                           std::function<void(const std::exception_ptr&)> then) {
  while (queued_ >= max_queued) run_oldest(UINT64_MAX, std::unique_lock(turn_));
  std::unique_lock lock(mutex_);
  // Detached, since the last owner of a backend may be one of its callbacks, or hold a lock that they need.
  if (hierarchy_ && !has_threads_) {
    for (int count = 0; count < threads; ++count) std::thread([self = shared_from_this()] { self->serve(); }).detach();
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

void Engine::help(std::uint64_t ticket) {
  while (queued_ > 0 && run_oldest(ticket, std::unique_lock(turn_, std::try_to_lock))) continue;
}

void Engine::drain(std::uint64_t ticket) {
  while (queued_ > 0 && run_oldest(ticket, std::unique_lock(turn_))) continue;
}

bool Engine::run_oldest(std::uint64_t ticket, std::unique_lock<std::mutex> turn) {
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

void Engine::serve() {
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

void Engine::abort() {
  const std::lock_guard lock(mutex_);
  if (hierarchy_) hierarchy_->give_up("it has left the group");
}

void Engine::close() {
  drain(UINT64_MAX);
  std::unique_ptr<HierarchicalCollectives> hierarchy;
  {
    const std::scoped_lock both(turn_, mutex_);
    hierarchy = std::move(hierarchy_);
  }
  has_work_.notify_all();
}

}  // namespace idist::detail::shm
