#include "launcher/process/spawner.hpp"

#include <csignal>
#include <thread>
#include <utility>

namespace idistrun::process {
namespace {

constexpr std::chrono::milliseconds stuck_after{250};

}  // namespace

void Spawner::post(std::function<void()> task) {
  if (!is_started_) std::thread(&Spawner::run, this).detach();
  is_started_ = true;
  {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  work_.notify_one();
}

void Spawner::run() {
  while (true) {
    std::unique_lock lock(mutex_);
    work_.wait(lock, [this] { return !tasks_.empty(); });
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

void Batch::run() {
  for (SpawnRequest& order : std::exchange(orders_, {})) {
    std::unique_lock lock(mutex_);
    if (is_cancelled_ || failure_) return;
    under_way_since_ = Clock::now();
    lock.unlock();
    pid_t pid = 0;
    try {
      pid = spawn(order.command);
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    order.descriptors.clear();
    lock.lock();
    if (pid != 0 && is_abandoned_) kill(-pid, SIGKILL);
    if (pid != 0) pids_.push_back(pid);
    under_way_since_.reset();
    progress_.notify_one();
  }
}

std::vector<pid_t> Batch::take(bool is_last) {
  std::unique_lock lock(mutex_);
  is_cancelled_ = is_cancelled_ || is_last;
  if (const auto since = under_way_since_) {
    progress_.wait_until(lock, *since + stuck_after, [&] { return under_way_since_ != since; });
  }
  is_abandoned_ = is_cancelled_;
  return std::exchange(pids_, {});
}

}  // namespace idistrun::process
