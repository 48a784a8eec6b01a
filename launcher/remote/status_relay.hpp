// Lets --status and --stacks find a remote launcher as they find an agent, and answers them with what a node says.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>

#include "launcher/events/journal.hpp"
#include "launcher/inspect/local_listener.hpp"
#include "launcher/remote/process_pool.hpp"
#include "launcher/remote/status_rounds.hpp"

namespace idistrun::remote {

// Must live as long as the event loop runs.
class StatusRelay {
 public:
  StatusRelay(const boost::asio::any_io_executor& executor, const job::RemoteSpec& spec, events::Journal& journal,
              const output::OutputSinks& sinks, ProcessPool& processes);

  void hear(int process, const control::NodeReport& report);
  void ended(int process);

 private:
  void greet(const inspect::Caller& caller);
  void advance();
  void perform(const StatusRounds::Ask& action);
  void perform(const StatusRounds::Conclude& action);
  nlohmann::json own_answer() const;
  void refuse(const inspect::Caller& caller, const std::string& error) const;

  const job::RemoteSpec& spec_;
  const output::OutputSinks& sinks_;
  ProcessPool& processes_;
  StatusRounds rounds_;
  std::map<int, inspect::Caller> callers_;  // by round
  inspect::LocalListener listener_;
  net::Alarm alarm_;
  std::string run_id_;
  StatusRounds::Time began_ = StatusRounds::Time::clock::now();
};

}  // namespace idistrun::remote
