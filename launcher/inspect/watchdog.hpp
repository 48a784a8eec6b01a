// torchrun's two watchdogs: the timers that workers set through a named pipe, and a limit on uninterruptible sleep.
// Either ends the job for good. Both are off unless a variable asks for them.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <map>
#include <string>
#include <utility>

#include "launcher/workers/worker_group.hpp"

namespace idistrun::inspect {

// Keeps the named pipe in place, if the job has one. It is the guardian's, which outlives the agent.
class TimerFile {
 public:
  // Throws job::UsageError.
  explicit TimerFile(const job::WatchdogSpec& spec);
  TimerFile(const TimerFile&) = delete;
  TimerFile& operator=(const TimerFile&) = delete;
  ~TimerFile();

 private:
  std::string path_;
};

// Must live as long as the event loop runs.
class Watchdog {
 public:
  Watchdog(const boost::asio::any_io_executor& executor, const job::WatchdogSpec& spec, workers::WorkerGroup& workers);

  // Just before the generation's workers are launched.
  void begin();

 private:
  using Time = net::Alarm::Time;
  struct Timer {
    double expiry = 0;  // in seconds since the epoch
    int signal = 0;
  };

  void await_requests();
  void read_requests();
  void take_request();
  void check();
  void check_timers();
  void check_sleepers();
  void fail(int rank, pid_t pid, std::string what);

  const job::WatchdogSpec& spec_;
  workers::WorkerGroup& workers_;
  boost::asio::posix::stream_descriptor pipe_;
  net::Alarm alarm_;
  std::string request_;                                    // as far as it has come
  std::map<std::pair<pid_t, std::string>, Timer> timers_;  // by process and scope
  std::map<pid_t, Time> asleep_since_;
};

}  // namespace idistrun::inspect
