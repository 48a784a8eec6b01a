// One node's part in the job: when its workers start and stop, and how it ends.
//
//   waiting -> working <-> idle -> finished
//      ^--------------------'
//
// After Launch the caller owes exactly one WorkersGone that does not linger. Exit comes before that only if the job has
// succeeded, after one that does.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rendezvous/session/client_session.hpp"

namespace idistrun::membership {

class Member {
 public:
  // `session` is the session with the coordinator, whenever there is one.
  Member(Context& context, const Consensus& consensus, std::optional<ClientSession>& session);

  Hello hello() const;
  void hear(const Message& message);
  void on(const WorkerFailed& event);
  void on(const WorkersGone& event);
  void on(const Interrupt& event);
  void on(const Notify& event);
  void on(const Note& event);
  // Owed before anything else in a step, since this agent may have been suspended.
  void mind_lease();
  void tick();
  Time deadline() const;

  // For the reports on its wait.
  void set_status(std::string status) { status_ = std::move(status); }
  void note_welcome();
  // Its workers' lease began at `lease_start`.
  void lose_coordinator(const std::string& host, const Disconnect& how, Time lease_start, bool was_self);
  // Its job has merged into an older twin, which it joins as a newcomer.
  void forsake_job(const std::string& host, Time lease_start);
  // There will be no other coordinator.
  void give_up(const std::string& reason);
  void end_with(Finish result);

  bool has_begun() const { return has_begun_; }
  bool wants_coordinator() const { return phase_ != Phase::finished && !result_ && !is_last_; }
  bool is_finished() const { return phase_ == Phase::finished; }
  Goodbye goodbye() const;
  // Under the last coordinator that it has lost.
  Time lease_start() const { return lease_start_; }
  // What it knows of the job by itself, once that has begun.
  std::optional<JobState> job_state() const;

 private:
  enum class Phase { waiting, working, idle, finished };

  void hear(const Waiting& message);
  void hear(const Start& message);
  void hear(const Stop& message);
  void hear(const Notify& message);
  void wait_until(Time end);
  Time wait_end() const;
  void report_wait();
  void fence_workers(Time lease_start);
  void take_over_success();
  void stop_workers(int signal, bool delivered);
  void send(const Message& message);
  bool is_leaving() const { return interrupt_ && interrupt_->leaves; }
  Finish own_result() const;
  void go_on_alone();
  void await_pause();
  void pause_alone();

  Context& context_;
  const Consensus& consensus_;
  std::optional<ClientSession>& session_;
  Phase phase_ = Phase::waiting;
  bool has_begun_ = false;
  bool is_assigned_ = false;  // in the last generation that it knows of
  bool is_spare_ = false;     // in one that is running
  bool is_hurried_ = false;
  bool is_last_ = false;  // it has lost its coordinator, and is to look for no other
  std::string status_;

  std::optional<Start> start_;
  std::vector<int> stop_signals_;  // that this generation's workers have had
  bool is_held_ = false;
  std::vector<StopWorkers> held_stops_;  // since each would let the workers run
  bool has_finished_ = false;
  bool is_forsaken_ = false;    // start_ was another job's
  bool has_succeeded_ = false;  // the whole job
  bool has_last_stop_ = false;
  std::optional<Interrupt> interrupt_;
  bool is_lingering_ = false;
  std::optional<Time> pause_signal_at_;  // when the job's workers last had it
  bool wants_pause_ = false;             // as in Hello
  std::optional<Finish> result_;
  bool was_told_ = false;  // as in Exit
  Ending ending_;          // what to judge by without a coordinator

  Time lease_start_;
  Time time_limit_;
  Time waiting_since_;
  Time wait_end_;
  Time next_report_;
  Time fence_ = never;
  Time leave_by_ = never;
  Time pause_by_ = never;
};

}  // namespace idistrun::membership
