// --on-failure: hands each failure's report to the user's command, on one node, while the job goes on.
#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "launcher/events/journal.hpp"
#include "launcher/policy/command_runner.hpp"
#include "rendezvous/protocol/effects.hpp"

namespace idistrun::policy {

// Must live as long as the event loop runs.
class FailureCommand {
 public:
  FailureCommand(const CommandContext& context, events::Journal& journal)
      : spec_(context.spec), journal_(journal), runner_(context) {}

  void start(workers::WorkerGroup& workers) {
    if (spec_.policy.on_failure) runner_.run_beside(workers);
  }
  void generation_started(const membership::Start& start) { start_ = start; }
  void report(const membership::Setback& setback);
  // Reports the result if that is a failure, and this node's to report. `done` is called once all runs are over.
  void close(const membership::Finish& result, bool was_told, std::function<void()> done);
  // For a stop signal after the job's end.
  void stop_waiting();

 private:
  bool is_ours(const membership::Finish& result) const;
  void enqueue(const std::string& report, const membership::Reason& reason, int code, bool ends_job);
  void advance();

  const job::JobSpec& spec_;
  events::Journal& journal_;
  CommandRunner runner_;
  std::optional<membership::Start> start_;
  std::deque<CommandRunner::Run> waiting_;
  std::function<void()> closed_;
};

}  // namespace idistrun::policy
