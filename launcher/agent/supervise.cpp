#include "launcher/agent/supervise.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdio>
#include <filesystem>

#include "launcher/agent/agent.hpp"
#include "launcher/control/commands.hpp"
#include "launcher/control/frames.hpp"
#include "launcher/control/reports.hpp"
#include "launcher/inspect/watchdog.hpp"
#include "launcher/machine/this_machine.hpp"
#include "launcher/output/message.hpp"
#include "launcher/plan/plan.hpp"
#include "launcher/process/spawn.hpp"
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

// Now, and not when the job ends with its state still in memory.
void make_state_folder(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (!error && access(folder.c_str(), W_OK | X_OK) != 0) error = {errno, std::generic_category()};
  if (error) cli::Setting{folder, "--state-dir"}.reject("cannot write there: " + error.message());
}

int guard(const job::JobSpec& spec, const std::function<void(process::AgentPipes)>& agent) {
  const process::Exit exit =
      process::guard({.stop_signals = spec.stop_signals,
                      .other_signals = {SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGWINCH},
                      .wake_after = std::min<cli::Duration>(std::chrono::seconds(1), spec.rendezvous.node_timeout / 4),
                      .grace = spec.grace},
                     agent);
  if (exit.signal == 0) return exit.code;
  std::error_code ignored;
  if (!spec.open_mpi.folder.empty()) std::filesystem::remove_all(spec.open_mpi.folder, ignored);
  output::complain(
      fmt::format("root cause: the launcher's agent on {} (pid {}) was killed by {}, so its workers were killed too",
                  spec.hostname, exit.pid, idist::signal_name(exit.signal)));
  return idist::exit_codes::launcher_failure;
}

// The remote launcher sends heartbeats while it waits for other hosts.
constexpr int silence_before_request_ms = 120'000;

void remove_own_file() {
  std::error_code ignored;
  const auto path = std::filesystem::read_symlink("/proc/self/exe", ignored);
  if (!path.parent_path().filename().string().starts_with("idistrun.")) return;
  std::filesystem::remove(path, ignored);
  std::filesystem::remove(path.parent_path(), ignored);
}

// Nothing if the remote launcher has gone. Reads not a byte more, since the agent takes over from here.
std::optional<job::LaunchRequest> await_request() {
  for (std::string bytes;;) {
    if (const auto frame = control::take_frame(bytes); frame && frame->kind == control::Frame::Kind::request) {
      return control::decode_request(frame->payload);
    }
    const std::size_t have = bytes.size(), need = control::frame_size(bytes);
    bytes.resize(need);
    pollfd input{.fd = STDIN_FILENO, .events = POLLIN};
    const ssize_t size =
        poll(&input, 1, silence_before_request_ms) > 0 ? read(STDIN_FILENO, &bytes[have], need - have) : 0;
    if (size <= 0) return std::nullopt;
    bytes.resize(have + size);
  }
}

void enter_folder(const std::string& folder) {
  if (chdir(folder.c_str()) == 0) return;
  throw std::runtime_error(
      fmt::format("cannot enter the working folder {}: {}; create it there, or start from a folder that all hosts have",
                  cli::shell_line({folder}), std::generic_category().message(errno)));
}

}  // namespace

int supervise(const job::JobSpec& spec) {
  if (!spec.state_folder.empty()) make_state_folder(spec.state_folder);
  const process::Descriptor events =
      spec.output.events_file ? open_events(*spec.output.events_file) : process::Descriptor();
  const inspect::TimerFile timers(spec.watchdog);
  return guard(spec, [&](process::AgentPipes pipes) { run_agent(spec, std::move(pipes), events.get()); });
}

int supervise(const job::RemoteSpec& spec, const std::string& version) {
  return guard(spec.first,
               [&](process::AgentPipes pipes) { remote::run_remote_launcher(spec, version, std::move(pipes)); });
}

int serve_request(bool is_copy) {
  if (is_copy) remove_own_file();
  const job::Machine machine = machine::this_machine();
  const auto variable = cli::variables_of(machine.environment);
  // srun's tasks are not waited for one by one, and its stdout is the user's from the start.
  const bool is_task = variable("SLURM_TASK_PID") == std::to_string(getpid());
  if (!is_task) {
    fmt::print("\n{} {} {}\n", control::is_ready, machine.hostname, variable("SSH_CONNECTION").value_or(""));
    std::fflush(stdout);
  }
  const auto request = await_request();
  if (!request) return idist::exit_codes::launcher_failure;

  const auto slurm_node = cli::parse_integer(variable("SLURM_NODEID").value_or(""), 0, INT_MAX);
  const int node = request->preset ? request->preset->node_rank : slurm_node.value_or(0);
  const auto give_up = [&](int code, const std::exception& error) {
    const std::string text = fmt::format("on {}: {}", machine.hostname, process::explain(error));
    std::fputs(control::encode({control::NodeReport::Kind::gave_up, node, code, text}, request->mark).c_str(), stderr);
    return code;
  };
  try {
    enter_folder(request->folder);
    if (request->umask) umask(*request->umask);
    job::JobSpec spec = plan::plan_job(*request, machine);
    spec.control = job::ControlAddress{request->mark, node, !request->preset, request->window};
    return supervise(spec);
  } catch (const cli::UsageError& error) {
    return give_up(idist::exit_codes::usage, error);
  } catch (const std::runtime_error& error) {
    return give_up(idist::exit_codes::launcher_failure, error);
  }
}

}  // namespace idistrun::agent
