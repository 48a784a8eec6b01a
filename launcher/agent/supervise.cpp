#include "launcher/agent/supervise.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <csignal>

#include "launcher/agent/agent.hpp"
#include "launcher/inspect/watchdog.hpp"
#include "launcher/output/message.hpp"
#include "launcher/remote/remote_launcher.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::agent {
namespace {

process::Descriptor open_events(const cli::Setting& path) {
  // Without O_NONBLOCK, a pipe that nobody reads would hang us here.
  const int number = open(path.value.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
  if (number >= 0) return {number, "open"};
  const int error = errno;
  const std::string reason = "cannot write it: " + std::generic_category().message(error);
  if (error != ENOSPC && error != EDQUOT) path.reject(reason);
  output::complain(fmt::format("{}: {}; the job goes on without an event log", path.value, reason));
  return {};
}

int guard(const job::JobSpec& spec, const std::function<void(process::AgentPipes)>& agent) {
  const process::Exit exit =
      process::guard({.stop_signals = spec.stop_signals,
                      .other_signals = {SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGWINCH},
                      .wake_after = std::min<cli::Duration>(std::chrono::seconds(1), spec.rendezvous.node_timeout / 4),
                      .grace = spec.grace},
                     agent);
  if (exit.signal == 0) return exit.code;
  output::complain(
      fmt::format("root cause: the launcher's agent on {} (pid {}) was killed by {}, so its workers were killed too",
                  spec.hostname, exit.pid, idist::signal_name(exit.signal)));
  return idist::exit_codes::launcher_failure;
}

}  // namespace

int supervise(const job::JobSpec& spec) {
  const process::Descriptor events =
      spec.output.events_file ? open_events(*spec.output.events_file) : process::Descriptor();
  const inspect::TimerFile timers(spec.watchdog);
  return guard(spec, [&](process::AgentPipes pipes) { run_agent(spec, std::move(pipes), events.get()); });
}

int supervise(const job::RemoteSpec& spec, const std::string& version) {
  return guard(spec.first,
               [&](process::AgentPipes pipes) { remote::run_remote_launcher(spec, version, std::move(pipes)); });
}

}  // namespace idistrun::agent
