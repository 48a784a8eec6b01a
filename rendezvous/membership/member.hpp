// One node's side of the job, as a pure state machine: events and the time go in, actions come out.
//
//   searching <-> waiting -> working <-> idle -> finished
//
// After Launch the caller owes exactly one WorkersGone, and Exit never comes before it. The caller performs actions
// in order, and sends Tick at deadline().
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/membership/judge.hpp"
#include "rendezvous/membership/liveness.hpp"
#include "rendezvous/membership/messages.hpp"

namespace idistrun::membership {

class Member {
 public:
  struct Config {
    Hello hello;
    std::string advice;  // said with each report on the wait for other nodes
    Time join_deadline;
    Duration node_timeout{};
    std::optional<Time> time_limit;
    Judge judge;
  };

  struct StillSearching {
    std::string status;
  };
  struct Connected {
    bool local;  // to a coordinator in this process, which cannot fall silent
  };
  struct Disconnected {
    std::string how;
  };
  struct Received {
    ToMember message;
  };
  struct WorkerFailed {
    bool certain;
  };
  struct WorkersGone {
    std::string evidence;
  };
  struct Tick {};
  using Event = std::variant<StillSearching, Connected, Disconnected, Received, WorkerFailed, WorkersGone, Interrupt,
                             Notify, Note, Tick>;

  struct Send {
    ToCoordinator message;
  };
  struct SearchAgain {};
  struct Launch {
    Start start;
  };
  struct StopWorkers {
    int signal;
    bool delivered;
  };
  struct SignalWorkers {
    int signal;
  };
  struct Exit {
    Finish result;
  };
  using Action = std::variant<Send, SearchAgain, Launch, StopWorkers, SignalWorkers, Note, Warn, Exit>;

  Member(Config config, Time now);

  std::vector<Action> step(const Event& event, Time now);
  std::optional<Time> deadline() const;

 private:
  enum class Phase { searching, waiting, working, idle, finished };

  void on(const StillSearching& event);
  void on(const Connected& event);
  void on(const Disconnected& event);
  void on(const Received& event);
  void on(const WorkerFailed& event);
  void on(const WorkersGone& event);
  void on(const Interrupt& event);
  void on(const Notify& event);
  void on(const Note& event);
  void on(const Tick& event);
  void hear(const Note& message);
  void hear(const Waiting& message);
  void hear(const Heartbeat& /*message*/) {}
  void hear(const Start& message);
  void hear(const Stop& message);
  void hear(const Notify& message);
  void hear(const Finish& message);

  bool joining() const { return phase_ == Phase::searching || phase_ == Phase::waiting; }
  bool beating() const { return connected_ && !local_; }
  void beat();
  void report_wait();
  void stop_workers(int signal, bool delivered);
  void send(ToCoordinator message);
  void exit(Finish result);
  void exit_without_coordinator();

  Config config_;
  Liveness liveness_;
  Phase phase_ = Phase::searching;
  bool connected_ = false;
  bool local_ = false;
  long silent_beats_ = 0;
  std::string status_;

  Start start_;
  std::vector<int> stop_signals_;  // that this generation's workers have had
  std::optional<Interrupt> interrupt_;
  std::optional<Finish> early_finish_;
  Ending ending_;  // what to judge by if the coordinator is lost

  Time now_;
  Time began_;
  Time next_beat_;
  Time next_report_;
  std::vector<Action> actions_;
};

}  // namespace idistrun::membership
