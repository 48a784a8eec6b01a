// Runs one of the user's shell commands beside the workers, one run at a time. A run is a session of its own, which
// belongs to no generation. Its process group ends with it.
#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "launcher/job/spec.hpp"
#include "launcher/output/relay.hpp"
#include "launcher/workers/worker_group.hpp"
#include "rendezvous/net/alarm.hpp"

namespace idistrun::policy {

struct CommandContext {
  boost::asio::any_io_executor executor;
  const job::JobSpec& spec;
  output::OutputSinks& sinks;
  const rlimit& open_files;
};

// Must live as long as the event loop runs.
class CommandRunner {
 public:
  struct Run {
    std::string input;
    cli::Environment variables;  // beyond the workers' own
    bool is_shown = false;       // its output goes to our stderr
  };
  // `fault` is such as "--health-check exited with code 1: no GPU", and empty after a success.
  using Done = std::function<void(const std::string& fault)>;

  explicit CommandRunner(CommandContext context);

  // `done` is called from inside only if the command cannot start.
  void start(const job::UserCommand& command, const Run& run, Done done);
  // Kills it, and `done` is not called.
  void cancel();
  bool is_running() const { return pid_ != 0; }

  // Owed before the first run, since the group reaps all of the agent's children.
  void run_beside(workers::WorkerGroup& workers);

 private:
  void note(const process::Exit& exit);
  pid_t spawn(const Run& run);
  void end(const std::string& what);

  CommandContext context_;
  net::Alarm alarm_;
  job::UserCommand command_;
  Done done_;
  pid_t pid_ = 0;
  std::set<pid_t> sessions_;  // of the runs that have not been reaped
  std::shared_ptr<output::Relay> output_;
};

}  // namespace idistrun::policy
