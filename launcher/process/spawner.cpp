#include "launcher/process/spawner.hpp"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <csignal>
#include <thread>
#include <utility>

namespace idistrun::process {
namespace {

constexpr std::chrono::milliseconds stuck_after{250};

}  // namespace

void Spawner::post(std::function<void()> task) {
  const auto run = [this] {
    const auto while_idle_too = boost::asio::make_work_guard(tasks_);
    tasks_.run();
  };
  if (!is_started_) std::thread(run).detach();
  is_started_ = true;
  boost::asio::post(tasks_, std::move(task));
}

void Batch::run() {
  for (SpawnRequest& request : std::exchange(requests_, {})) {
    std::unique_lock lock(mutex_);
    if (is_cancelled_ || failure_) return;
    under_way_since_ = Clock::now();
    lock.unlock();
    pid_t pid = 0;
    try {
      pid = spawn(request.command);
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    request.descriptors.clear();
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
