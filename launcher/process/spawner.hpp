// A thread that starts processes, so that a slow file server or a long row of workers never holds up the caller.
#pragma once

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "launcher/process/descriptor.hpp"
#include "launcher/process/spawn.hpp"

namespace idistrun::process {

// Lives until the process exits: its thread may be stuck for good, and the kernel kills what it started when it ends.
class Spawner {
 public:
  // Tasks run in order. The first starts the thread, which throws std::system_error if it cannot.
  void post(std::function<void()> task) {
    const auto run = [this] {
      const auto while_idle_too = boost::asio::make_work_guard(tasks_);
      tasks_.run();
    };
    if (!is_started_) std::thread(run).detach();
    is_started_ = true;
    boost::asio::post(tasks_, std::move(task));
  }

 private:
  boost::asio::io_context tasks_;
  bool is_started_ = false;
};

// Commands that the spawner's thread starts in order, until one fails.
class Batch {
 public:
  struct SpawnRequest {
    Command command;
    std::vector<Descriptor> descriptors;  // that it names, to be closed once it has started
  };

  explicit Batch(std::vector<SpawnRequest> requests) : requests_(std::move(requests)) {}

  // On the spawner's thread.
  void run() {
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

  // The pids that have not been taken yet. A process runs before its pid is known, so this waits for the one that is
  // under way, unless that is stuck. With `is_last`, nothing more is started, and a stuck one is killed if it comes
  // free.
  std::vector<pid_t> take(bool is_last) {
    std::unique_lock lock(mutex_);
    is_cancelled_ = is_cancelled_ || is_last;
    if (const auto since = under_way_since_) {
      progress_.wait_until(lock, *since + stuck_after, [&] { return under_way_since_ != since; });
    }
    is_abandoned_ = is_cancelled_;
    return std::exchange(pids_, {});
  }

  // Once it has run: what spawn() threw, if anything.
  std::exception_ptr failure() const { return failure_; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds stuck_after{250};

  std::vector<SpawnRequest> requests_;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable progress_;
  std::vector<pid_t> pids_;
  std::optional<Clock::time_point> under_way_since_;
  bool is_cancelled_ = false;
  bool is_abandoned_ = false;
};

}  // namespace idistrun::process
