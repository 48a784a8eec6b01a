// A thread that starts processes, so that a slow file server or a long row of workers never holds up the caller.
#pragma once

#include <boost/asio/io_context.hpp>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "launcher/process/descriptor.hpp"
#include "launcher/process/spawn.hpp"

namespace idistrun::process {

// Lives until the process exits: its thread may be stuck for good, and the kernel kills what it started when it ends.
class Spawner {
 public:
  // Tasks run in order. The first starts the thread, which throws std::system_error if it cannot.
  void post(std::function<void()> task);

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
  void run();

  // The pids that have not been taken yet. A process runs before its pid is known, so this waits for the one that is
  // under way, unless that is stuck. With `is_last`, nothing more is started, and a stuck one is killed if it comes
  // free.
  std::vector<pid_t> take(bool is_last);
  // Once it has run: what spawn() threw, if anything.
  std::exception_ptr failure() const { return failure_; }

 private:
  using Clock = std::chrono::steady_clock;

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
