// Threads that start processes, so that a slow file server or a long row of workers never holds up the caller.
#pragma once

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "launcher/process/descriptor.hpp"
#include "launcher/process/spawn.hpp"

namespace idistrun::process {

// Lives until the process exits: a thread may be stuck for good, and the kernel kills what it started when it ends.
class Spawner {
 public:
  // Tasks run in order. The first starts their thread, which throws std::system_error if it cannot.
  void post(std::function<void()> task) {
    if (!is_started_) start_thread(tasks_);
    is_started_ = true;
    boost::asio::post(tasks_, std::move(task));
  }

  // From a task: has a second thread run `help` at some time, or never if there can be no more threads. Each spawn
  // waits for the child's turn on a core and then for its own, which on busy cores takes most of the time.
  void enlist(std::function<void()> help) {
    try {
      if (!has_helper_) start_thread(help_);
    } catch (const std::system_error&) {
      return;
    }
    has_helper_ = true;
    boost::asio::post(help_, std::move(help));
  }

 private:
  static void start_thread(boost::asio::io_context& tasks) {
    std::thread([&tasks] {
      const auto while_idle_too = boost::asio::make_work_guard(tasks);
      tasks.run();
    }).detach();
  }

  boost::asio::io_context tasks_;
  boost::asio::io_context help_;
  bool is_started_ = false;
  bool has_helper_ = false;
};

// Commands that the spawner's threads start. Workers are known by their order, so one counts as started only if all
// before it do, and is killed if they never will.
class Batch : public std::enable_shared_from_this<Batch> {
 public:
  struct SpawnRequest {
    Command command;
    std::vector<Descriptor> descriptors;  // that it names, to be closed once it has started
  };

  explicit Batch(std::vector<SpawnRequest> requests) : requests_(std::move(requests)), outcomes_(requests_.size()) {}

  // As a task of the spawner.
  void run(Spawner& spawner) {
    if (requests_.size() > 2) spawner.enlist([self = shared_from_this()] { self->work(); });
    work();
    std::unique_lock lock(mutex_);
    progress_.wait(lock, [&] { return under_way_ == 0; });
    for (SpawnRequest& request : requests_) request.descriptors.clear();
    kill_those_from(ready_);
  }

  // The pids that have not been taken yet. A process runs before its pid is known, so this waits for those that are
  // under way, unless one is stuck. With `is_last`, nothing more is started, and a stuck one is killed if it comes
  // free.
  std::vector<pid_t> take(bool is_last) {
    std::unique_lock lock(mutex_);
    is_cancelled_ = is_cancelled_ || is_last;
    const std::size_t begun = begun_;
    progress_.wait_until(lock, last_begun_at_ + stuck_after, [&] { return ready_ >= begun || under_way_ == 0; });
    std::vector<pid_t> pids;
    for (; !is_abandoned_ && taken_ < ready_; ++taken_) pids.push_back(std::exchange(outcomes_[taken_].pid, 0));
    is_abandoned_ = is_cancelled_;
    if (is_abandoned_) kill_those_from(taken_);
    return pids;
  }

  // Once it has run: what spawn() threw for the first that did not start, if anything.
  std::exception_ptr failure() const { return ready_ < outcomes_.size() ? outcomes_[ready_].failure : nullptr; }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds stuck_after{250};

  struct Outcome {
    pid_t pid = 0;  // until it is taken or killed
    std::exception_ptr failure;
  };

  void work() {
    std::unique_lock lock(mutex_);
    while (begun_ < requests_.size() && !is_cancelled_ && !has_failed_) {
      const std::size_t index = begun_++;
      ++under_way_;
      last_begun_at_ = Clock::now();
      lock.unlock();
      Outcome outcome;
      try {
        outcome.pid = spawn(requests_[index].command);
      } catch (const std::exception&) {
        outcome.failure = std::current_exception();
      }
      requests_[index].descriptors.clear();
      lock.lock();
      outcomes_[index] = outcome;
      has_failed_ |= outcome.pid == 0;
      while (ready_ < begun_ && outcomes_[ready_].pid != 0) ++ready_;
      if (is_abandoned_) kill_those_from(taken_);
      --under_way_;
      progress_.notify_all();
    }
  }

  void kill_those_from(std::size_t first) {
    for (Outcome& outcome : std::span(outcomes_).subspan(first)) {
      if (outcome.pid != 0) kill(-std::exchange(outcome.pid, 0), SIGKILL);
    }
  }

  std::vector<SpawnRequest> requests_;
  std::mutex mutex_;
  std::condition_variable progress_;
  std::vector<Outcome> outcomes_;
  // Counts of the first requests.
  std::size_t begun_ = 0;
  std::size_t ready_ = 0;
  std::size_t taken_ = 0;
  std::size_t under_way_ = 0;
  Clock::time_point last_begun_at_{};
  bool has_failed_ = false;
  bool is_cancelled_ = false;
  bool is_abandoned_ = false;
};

}  // namespace idistrun::process
