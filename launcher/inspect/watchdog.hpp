// torchrun's two watchdogs: the timers that workers set through a named pipe, and a limit on uninterruptible sleep.
// Either ends the job for good. Both are off unless a variable asks for them.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <map>
#include <optional>
#include <string>

#include "launcher/diagnosis/timers.hpp"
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

  void await_requests();
  void read_requests();
  void check();
  void check_timers();
  void check_sleepers();
  std::optional<int> rank_of(pid_t pid) const;
  void fail(int rank, pid_t pid, std::string what);

  const job::WatchdogSpec& spec_;
  workers::WorkerGroup& workers_;
  boost::asio::posix::stream_descriptor pipe_;
  net::Alarm alarm_;
  diagnosis::Timers timers_;
  std::map<pid_t, Time> asleep_since_;
};

}  // namespace idistrun::inspect
