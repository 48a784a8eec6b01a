// All that looks into running workers: hang reports, and the answers to --status and --stacks.
// Workers and those commands call the agent's one local socket, and say with their first byte what they are.
#pragma once

#include <deque>

#include "launcher/inspect/hang_watch.hpp"
#include "launcher/inspect/mpi_watch.hpp"
#include "launcher/inspect/watchdog.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class Inspection {
 public:
  Inspection(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
             workers::WorkerGroup& workers, const SendNote& send);

  // Until the next begin, other nodes get no answers, which would show the last generation's workers as exited.
  void end() { is_in_generation_ = false; }
  // Just before the generation's workers are launched.
  void begin(const job::RankAssignment& assignment);
  void hear(const membership::Note& note);
  // --status finds this agent no more.
  void close() { acceptor_.close(); }
  void watch_mpi_init() { mpi_.watch(); }

 private:
  // Not before its first generation, between two, or as a spare.
  bool takes_part() const { return is_in_generation_ && !(workers_.is_stopping() && workers_.is_idle()); }
  void accept();
  void greet(const std::shared_ptr<LocalSocket>& caller, pid_t pid);
  void answer(const std::shared_ptr<LocalSocket>& caller, const diagnosis::Snapshot& job) const;

  const job::JobSpec& spec_;
  workers::WorkerGroup& workers_;
  LocalRanks ranks_;
  Survey survey_;
  HangWatch hangs_;
  MpiWatch mpi_;
  Watchdog watchdog_;
  boost::asio::local::stream_protocol::acceptor acceptor_;
  net::Alarm accept_again_;
  std::deque<std::weak_ptr<LocalSocket>> callers_;
  bool is_in_generation_ = false;
  net::Alarm::Time began_ = net::Alarm::Time::clock::now();
};

}  // namespace idistrun::inspect
