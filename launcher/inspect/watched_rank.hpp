// What the agent knows of one rank: the probes into its processes, and what they have shown over time.
#pragma once

#include <bitset>

#include "launcher/inspect/heartbeats.hpp"
#include "launcher/inspect/probe.hpp"
#include "launcher/workers/worker_start.hpp"

namespace idistrun::inspect {

// Of a worker and its descendants.
struct Usage {
  double cpu_seconds = 0;
  double work_seconds = 0;  // with their reading, writing and waking turned into such time
  std::int64_t memory_bytes = 0;
  bool has_stopped_process = false;
  bool has_runnable_process = false;
  std::vector<pid_t> processes;
  char state = 0;  // of the worker itself, as ps shows it
};

class WatchedRank {
 public:
  using Time = Probe::Time;

  const std::vector<std::shared_ptr<Probe>>& probes() const { return probes_; }
  // Of a worker's processes, the rank is the one that has come furthest, and else the first. Null if there is none.
  std::shared_ptr<Probe> main_probe() const;
  bool has_room() const;
  void add(std::shared_ptr<Probe> probe);
  // Forgets the processes that have ended, but for what they said last.
  void refresh(const workers::StartedWorker& worker);

  Heartbeats& heartbeats() { return heartbeats_; }
  const Heartbeats& heartbeats() const { return heartbeats_; }
  // It is in a debugger for as long as the result is held.
  std::shared_ptr<void> begin_debugging();
  bool is_debugged() const { return !debugging_.expired(); }
  // How long it is known to have been blocked in one call. An answer that is older than `freshness` proves nothing.
  double blocked_in_call(double freshness) const;

  void note_pulse();
  Time progressed() const { return progressed_; }
  double resting() const;
  // It rests while its work stays under this share of the time.
  void note_work(const Usage& usage, double share);
  void note_traffic(double bytes, double resting_bytes_per_second);
  void end_rest();
  // Its first detailed answer in a rest is work that it does for us.
  void overlook_work();

  // Without its place in the job, and with `addresses` if its stack has yet to be named.
  diagnosis::RankState state(bool is_alive, const Usage& usage, std::vector<std::uint64_t>& addresses) const;
  void keep_stack(std::vector<diagnosis::StackFrame> stack);
  diagnosis::Testimony testimony(const workers::StartedWorker& worker, bool is_alive) const;

 private:
  struct Ended {
    diagnosis::Testimony told;
    int stage = 0;
    Time time;
  };

  diagnosis::Testimony testimony_of(const Probe& probe) const;

  std::vector<std::shared_ptr<Probe>> probes_;
  Heartbeats heartbeats_;
  std::weak_ptr<void> debugging_;
  std::shared_ptr<Time> debugged_;  // when that last ended
  std::optional<Ended> ended_;
  Time progressed_ = Time::clock::now();
  Time blocked_on_output_;
  bool is_blocked_on_output_ = false;

  static constexpr std::size_t pulses_kept = 60;
  std::bitset<pulses_kept> in_call_, in_message_;
  std::size_t pulses_ = 0;

  Time busy_ = Time::clock::now();
  std::optional<std::pair<Time, double>> work_, traffic_;
  double excess_work_ = 0;
  int runnable_in_a_row_ = 0;
  std::optional<double> credit_;

  std::vector<diagnosis::StackFrame> named_stack_;
  Time named_at_;
};

}  // namespace idistrun::inspect
