// All that looks into running workers: hang reports, and the answers to --status and --stacks.
// Workers and those commands call the agent's one local socket, and say with their first byte what they are.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "launcher/inspect/departure_watch.hpp"
#include "launcher/inspect/hang_watch.hpp"
#include "launcher/inspect/local_listener.hpp"
#include "launcher/inspect/mpi_watch.hpp"
#include "launcher/inspect/post_mortem.hpp"
#include "launcher/inspect/straggler_watch.hpp"
#include "launcher/inspect/stranded_watch.hpp"
#include "launcher/inspect/watchdog.hpp"
#include "launcher/tunnel/visitor.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class Inspection {
 public:
  Inspection(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
             workers::WorkerGroup& workers, const SendNote& send, std::function<void(tunnel::Visitor)> pass_on);

  // Until the next begin, other nodes get no answers, which would show the last generation's workers as exited.
  void end() { is_in_generation_ = false; }
  // Just before the generation's workers are launched.
  void begin(const job::RankAssignment& assignment);
  void hear(const membership::Note& note);
  // --status finds this agent no more.
  void close() { listener_.close(); }
  void serve_state(state::Keeper& keeper) {
    keeper_ = &keeper;
    ranks_.follow_commits(keeper);
  }
  void watch_mpi_init() { mpi_.watch(); }
  // By local rank, as of the last pulse.
  std::vector<diagnosis::Heartbeat> heartbeats() const;
  // For a remote launcher's callers. The answer is empty if this node has no workers.
  void summarize_job(bool stacks, std::function<void(const std::string& answer)> done);

 private:
  // Not before its first generation, between two, or as a spare.
  bool takes_part() const { return is_in_generation_ && !(workers_.is_stopping() && workers_.is_idle()); }
  void greet(const Caller& caller, pid_t pid);
  void greet_rank(const Caller& caller, pid_t pid, char letter);
  void survey(bool stacks, Survey::Done done);
  nlohmann::json about() const;
  void answer(const Caller& caller, const diagnosis::Snapshot& job) const;

  const job::JobSpec& spec_;
  workers::WorkerGroup& workers_;
  LocalRanks ranks_;
  Survey survey_;
  HangWatch hangs_;
  StragglerWatch stragglers_;
  DepartureWatch departures_;
  MpiWatch mpi_;
  Watchdog watchdog_;
  PostMortem post_mortem_;
  StrandedWatch stranded_;
  std::function<void(tunnel::Visitor)> pass_on_;
  state::Keeper* keeper_ = nullptr;
  LocalListener listener_;
  bool is_in_generation_ = false;
  net::Alarm::Time began_ = net::Alarm::Time::clock::now();
};

}  // namespace idistrun::inspect
