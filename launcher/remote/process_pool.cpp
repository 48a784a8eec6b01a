#include "launcher/remote/process_pool.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <boost/asio/post.hpp>
#include <csignal>
#include <filesystem>
#include <utility>

#include "runtime/base/exit_codes.hpp"

namespace idistrun::remote {
namespace {

control::Binary own_binary(const std::string& version) {
  utsname system{};
  uname(&system);
  return {own_path(), process::read_file("/proc/self/exe", std::size_t{1} << 30), version,
          fmt::format("{} {}", system.sysname, system.machine)};
}

int own_umask() {
  const mode_t mask = umask(0777);
  umask(mask);
  return static_cast<int>(mask);
}

}  // namespace

std::string own_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

ProcessPool::ProcessPool(const boost::asio::any_io_executor& executor, output::OutputSinks& sinks,
                         const job::RemoteSpec& spec, const std::string& version, rlimit open_files, Handlers handlers)
    : spec_(spec),
      open_files_(open_files),
      handlers_(std::move(handlers)),
      binary_(own_binary(version)),
      script_(control::bootstrap_script(binary_)),
      context_{executor,
               sinks,
               binary_,
               control::make_mark(spec.id),
               process::is_interactive(STDIN_FILENO),
               spec.uses_srun(),
               handlers_.ready,
               handlers_.report} {}

void ProcessPool::spawn(int process, std::vector<std::string> words, const std::string& executable,
                        const cli::Environment& environment) {
  process::Command command{.executable = executable, .arguments = std::move(words), .open_files = open_files_};
  for (const auto& [name, value] : environment) command.environment.push_back(fmt::format("{}={}", name, value));
  auto made = std::make_unique<RemoteProcess>(context_, process, std::move(command));
  unreaped_[made->pid()] = process;
  alive_[process] = std::move(made);
}

void ProcessPool::start_srun() {
  const control::NodeReport missing{
      control::NodeReport::Kind::gave_up, 0, idist::exit_codes::launcher_failure,
      "a node lacks " + binary_.path + "; put idistrun on a file system that all nodes share"};
  spawn(0, control::srun_command(spec_, binary_.path, encode(missing, context_.mark)), spec_.ssh_or_srun,
        control::srun_environment(spec_));
}

void ProcessPool::connect(int process, const job::RemoteSpec::Node& node) {
  if (node.is_local) {
    cli::Environment environment = spec_.environment;
    environment.erase("SSH_CONNECTION");
    return spawn(process, {"idistrun", std::string(control::serve_flag)}, binary_.path, environment);
  }
  spawn(process, control::ssh_command(spec_, node.host, script_), spec_.ssh_or_srun, spec_.environment);
  alive_.at(process)->send_bytes(binary_.path.substr(0, binary_.path.find('\n')) + "\n");
}

void ProcessPool::send_request(int process, job::LaunchRequest request) {
  request.mark = context_.mark;
  request.umask = own_umask();
  request.is_interactive = context_.prompts;
  alive_.at(process)->send_request(request);
}

void ProcessPool::send(int process, const control::Frame& frame) {
  if (alive_.contains(process)) alive_.at(process)->send(frame);
}

void ProcessPool::broadcast(const control::Frame& frame) {
  for (const auto& [_, process] : alive_) {
    if (process->has_request()) process->send(frame);
  }
}

void ProcessPool::beat() {
  long_ended_ = std::exchange(just_ended_, {});
  for (const auto& [_, process] : alive_) {
    if (process->is_logged_in()) process->send({control::Frame::Kind::heartbeat});
  }
}

void ProcessPool::kill(int process) {
  if (const pid_t pid = alive_.at(process)->pid(); unreaped_.contains(pid)) ::kill(-pid, SIGKILL);
}

void ProcessPool::drop(int process) {
  if (!alive_.contains(process)) return;
  alive_.at(process)->hang_up();
  kill(process);
}

void ProcessPool::kill_all() {
  for (const auto& [number, _] : alive_) kill(number);
}

void ProcessPool::hang_up() {
  for (const auto& [number, process] : alive_) {
    if (!process->is_logged_in()) kill(number);
    process->hang_up();
  }
}

void ProcessPool::take(const process::Exit& exit) {
  if (!unreaped_.contains(exit.pid)) return;
  const int number = unreaped_.extract(exit.pid).mapped();
  alive_.at(number)->finish();
  // Behind the reports that were still in its pipe.
  boost::asio::post(context_.executor, [this, number, exit] {
    const std::string errors = just_ended_.emplace_back(std::move(alive_.extract(number).mapped()))->early_errors();
    handlers_.ended(number, exit.signal == 0 ? exit.code : idist::exit_codes::of_signal(exit.signal), errors);
  });
}

}  // namespace idistrun::remote
