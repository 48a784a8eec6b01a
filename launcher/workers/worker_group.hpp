// This node's workers, one generation at a time, and whatever they start.
//
//   idle -> running -> lingering -> terminating -> killing -> idle
//                         '--> sparing --^
//
// Once the workers have exited, what they left behind gets a moment to finish, then TERM, then KILL. After their
// success it is spared, until a stop. A generation is reported gone only when no descendant is left. The fork server
// belongs to no generation.
// worker_group.cpp starts, signals and reaps the workers, and worker_group_ending.cpp brings a generation to its end.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "launcher/diagnosis/finding.hpp"
#include "launcher/process/dead_man_switch.hpp"
#include "launcher/process/oom_watch.hpp"
#include "launcher/workers/worker_start.hpp"

namespace idistrun::workers {

class WorkerGroup {
 public:
  // Each may be called from inside a call to the group.
  struct Handlers {
    std::function<void(bool certain)> failed;
    // If something `lingers`, it is called again once that is gone too.
    std::function<void(const diagnosis::Evidence& evidence, bool lingers)> gone;
    std::function<void()> began_mpi;
    std::function<void(int rank)> exited;
  };

  // Those who look into the workers.
  struct Observers {
    std::function<diagnosis::Testimony(int local_rank)> testimony;
    std::function<void(const diagnosis::Finding&)> ended;  // for a worker that was not told to
  };

  // Children of the agent that belong to no generation.
  struct Bystanders {
    process::Spare owns;
    std::function<void(const process::Exit&)> reaped;  // for each child, whoever's it is
  };

  WorkerGroup(WorkerContext context, Handlers handlers);
  void observe(Observers observers) { observers_ = std::move(observers); }
  void tolerate(Bystanders bystanders) { bystanders_.push_back(std::move(bystanders)); }

  // With a `start_error`, it fails at once for that reason.
  void launch(const job::RankAssignment& assignment, const std::optional<job::StartError>& start_error = std::nullopt);
  // Each worker of the next generation gets SIGUSR1 once it has a handler.
  void repeat_pause_signal() { owes_pause_signal_ = true; }
  void stop(int signal, bool delivered);
  void reap();
  // For a failure that no exit shows. Ignored once the workers are being stopped.
  void fail(diagnosis::Finding finding);
  // The same for a rank that is stuck in MPI, and so has no exit code of its own.
  void fail_in_mpi(int rank, const std::string& what);
  // For a worker that has raised and does not exit. Its exception is found once it has been stopped.
  void fail_unexited();

  // Makes sure that every worker that runs is among those below.
  void catch_up();
  // Both are the last generation's. Its workers are in the order of their local ranks.
  const job::RankAssignment& assignment() const { return assignment_; }
  const std::vector<StartedWorker>& started() const { return started_; }
  // Of the worker that this process is, or descends from.
  std::optional<int> local_rank_of(pid_t pid) const;
  bool is_alive(pid_t pid) const { return alive_.contains(pid); }
  bool has_finished(int rank) const { return std::ranges::count(evidence_.finished, rank) > 0; }
  std::optional<int> rank_in_mpi_init() const { return mpi_ ? mpi_->waiting_rank() : std::nullopt; }
  bool is_idle() const { return phase_ == Phase::idle; }
  bool is_stopping() const { return is_stopping_; }

  void signal_workers(int signal);
  // The workers have had a signal, from whomever, that does not end the job.
  void note_signal(int signal);
  void suspend(bool is_suspended);
  bool is_suspended() const { return is_suspended_; }
  // To the process groups of all workers but this rank's.
  void signal_others(int rank, int signal) const;
  // Kills a worker that has put off the stop signal and can never answer it. It counts as ended by that signal.
  void end_stranded(int local_rank);
  void resize_terminals();

  // Lets what was spared outlive us. Returns the streams that it may still write to.
  const std::vector<std::shared_ptr<output::Relay>>& release_leftovers();
  // Kills every descendant, for an agent that cannot go on.
  void abort();
  void remove_scratch();

 private:
  using Time = net::Alarm::Time;
  enum class Phase { idle, running, lingering, sparing, terminating, killing };
  struct Worker {
    StartedWorker started;
    diagnosis::Observation seen;
    int seen_ready = 0;  // how often in a row, for the signal that it is owed
    // A wrapper script has died of a signal, and the programs that it started, which know how to save, stand for it.
    std::set<pid_t> savers;
    std::set<pid_t> stop_handlers;  // who would be its savers if it died of the stop signal
    bool is_stranded = false;
    process::Exit outcome;
  };

  void adopt(const StartedWorker& worker);
  void end_startup(const std::optional<job::StartError>& start_error);
  bool cut_startup(int signal);
  void deliver_pause_signal();
  std::set<pid_t> live_groups() const;
  void signal_groups(int signal) const;
  void send_stop_signal(int signal, bool delivered);
  diagnosis::LeftBehind collect(const StartedWorker& worker) const;
  bool hand_over_to_savers(Worker& worker, const process::Exit& exit) const;
  void follow_savers(const process::Exit& exit);
  void conclude(pid_t pid, const process::Exit& exit);
  void report(diagnosis::Finding finding);
  std::vector<process::Vitals> descendants() const;
  bool has_leftovers() const;
  bool is_saving() const;
  void advance();
  void on_alarm();
  void report_stragglers();
  void spare_leftovers();
  void terminate_leftovers();
  void kill_all(bool after_grace);
  void give_up();
  void close_services();
  void finish();

  WorkerContext context_;
  Handlers handlers_;
  Observers observers_;
  std::vector<Bystanders> bystanders_;
  LogFolder logs_;
  process::Spawner spawner_;
  net::Alarm alarm_;
  net::Alarm handler_alarm_;

  Phase phase_ = Phase::idle;
  std::shared_ptr<Startup> startup_;  // nothing is reaped meanwhile, since a pid may not be known yet
  job::RankAssignment assignment_;
  std::vector<StartedWorker> started_;
  std::map<pid_t, Worker> alive_;
  std::set<pid_t> groups_;  // and sessions, of all this generation's workers
  std::deque<process::DeadManSwitch> switches_;
  std::vector<std::shared_ptr<output::Relay>> relays_;
  std::shared_ptr<MpiServices> mpi_;
  std::optional<process::OomWatch> oom_;
  diagnosis::Evidence evidence_;
  std::set<pid_t> spared_;      // from the stop signal
  std::set<pid_t> spared_for_;  // the programs that need those while they save
  std::set<int> passed_on_;     // the signals that do not stop the job
  bool owes_pause_signal_ = false;
  bool sent_pause_signal_ = false;  // to the workers alone, where a scheduler signals their children too
  bool is_suspended_ = false;
  int stop_signal_ = 0;
  bool is_stopping_ = false;  // the job is, even if no worker is left here
  std::optional<Time> grace_end_;
};

}  // namespace idistrun::workers
