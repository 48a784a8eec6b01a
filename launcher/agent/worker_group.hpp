// This node's workers, one generation at a time, and whatever they start.
//
//   idle -> running -> lingering -> terminating -> killing -> idle
//
// Once the workers have exited, what they left behind gets a moment to finish, then TERM, then KILL. A generation is
// reported gone only when no descendant is left. The fork server belongs to no generation.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "launcher/agent/worker_start.hpp"
#include "launcher/diagnosis/evidence.hpp"
#include "launcher/process/oom_watch.hpp"

namespace idistrun::agent {

class WorkerGroup {
 public:
  // Either may be called from inside a call to the group.
  struct Handlers {
    std::function<void(bool certain)> failed;
    std::function<void(const std::string& evidence)> gone;
  };

  WorkerGroup(Site site, Handlers handlers);

  // With an `obstacle`, it fails at once for that reason.
  void launch(const job::Seat& seat, const std::optional<job::Obstacle>& obstacle = std::nullopt);
  void stop(int signal, bool delivered);
  void reap();
  // For a failure that no exit shows. Ignored once the workers are being stopped.
  void fail(diagnosis::Finding finding);

  // The last generation's, by local rank.
  const std::vector<StartedWorker>& started() const { return started_; }
  bool is_alive(pid_t pid) const { return alive_.contains(pid); }
  bool is_idle() const { return phase_ == Phase::idle; }
  bool is_stopping() const { return is_stopping_; }

  void signal_workers(int signal);
  // The workers have had a signal, from whomever, that does not end the job.
  void note_signal(int signal);
  void signal_groups(int signal) const;
  void resize_terminals();
  void remove_scratch() { logs_.remove_scratch(); }

 private:
  using Time = net::Alarm::Time;
  enum class Phase { idle, running, lingering, terminating, killing };
  struct Worker {
    StartedWorker started;
    diagnosis::Observation seen;
  };

  static diagnosis::LeftBehind collect(const StartedWorker& worker);
  void conclude(pid_t pid, const process::Exit& exit);
  void report(diagnosis::Finding finding);
  std::vector<process::Descendant> descendants() const;
  bool has_leftovers() const;
  void advance();
  void on_alarm();
  void report_stragglers();
  void terminate_leftovers();
  void kill_all(bool after_grace);
  void give_up();
  void finish();

  Site site_;
  Handlers handlers_;
  LogFolder logs_;
  net::Alarm alarm_;

  Phase phase_ = Phase::idle;
  std::vector<StartedWorker> started_;
  std::map<pid_t, Worker> alive_;
  std::set<pid_t> groups_;  // and sessions, of all this generation's workers
  std::vector<std::shared_ptr<Relay>> relays_;
  std::unique_ptr<process::FanOut> shared_stdin_;
  std::shared_ptr<store::PmiServer> pmi_;
  std::optional<process::OomWatch> oom_;
  diagnosis::Evidence evidence_;
  std::set<int> passed_on_;  // the signals that do not stop the job
  int stop_signal_ = 0;
  bool is_stopping_ = false;  // the job is, even if no worker is left here
  std::optional<Time> grace_end_;
};

}  // namespace idistrun::agent
