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

CarrierPool::CarrierPool(const boost::asio::any_io_executor& executor, output::Outlets& outlets,
                         const job::FrontSpec& spec, const std::string& version, rlimit open_files, Handlers handlers)
    : spec_(spec),
      open_files_(open_files),
      handlers_(std::move(handlers)),
      binary_(own_binary(version)),
      script_(control::bootstrap_script(binary_)),
      site_{
          executor,        outlets,         binary_, control::make_mark(spec.id), process::is_interactive(STDIN_FILENO),
          handlers_.ready, handlers_.report} {}

void CarrierPool::carry(int carrier, std::vector<std::string> words, const std::string& executable,
                        const cli::Environment& environment) {
  process::Command command{.executable = executable, .arguments = std::move(words), .open_files = open_files_};
  for (const auto& [name, value] : environment) command.environment.push_back(fmt::format("{}={}", name, value));
  auto made = std::make_unique<Carrier>(site_, carrier, std::move(command));
  unreaped_[made->pid()] = carrier;
  alive_[carrier] = std::move(made);
}

void CarrierPool::start_srun() {
  const control::Report missing{
      control::Report::Kind::gave_up, 0, idist::exit_codes::launcher_failure,
      "a node lacks " + binary_.path + "; put idistrun on a file system that all nodes share"};
  carry(0, control::srun_command(spec_, binary_.path, encode(missing, site_.mark)), spec_.carrier,
        control::srun_environment(spec_));
}

void CarrierPool::call(int carrier, const job::FrontSpec::Node& node) {
  if (node.is_local) {
    cli::Environment environment = spec_.environment;
    environment.erase("SSH_CONNECTION");
    return carry(carrier, {"idistrun", std::string(control::from_front)}, binary_.path, environment);
  }
  carry(carrier, control::ssh_command(spec_, node.host, script_), spec_.carrier, spec_.environment);
  alive_.at(carrier)->send_bytes(binary_.path.substr(0, binary_.path.find('\n')) + "\n");
}

void CarrierPool::send_order(int carrier, job::Order order) {
  order.mark = site_.mark;
  order.umask = own_umask();
  order.is_interactive = site_.prompts;
  alive_.at(carrier)->send_order(order);
}

void CarrierPool::send(int carrier, const control::Frame& frame) {
  if (alive_.contains(carrier)) alive_.at(carrier)->send(frame);
}

void CarrierPool::send_to_ordered(const control::Frame& frame) {
  for (const auto& [_, carrier] : alive_) {
    if (carrier->is_ordered()) carrier->send(frame);
  }
}

void CarrierPool::beat() {
  long_ended_ = std::exchange(just_ended_, {});
  for (const auto& [_, carrier] : alive_) {
    if (carrier->is_logged_in()) carrier->send({control::Frame::Kind::heartbeat});
  }
}

void CarrierPool::expect_end() {
  for (const auto& [_, carrier] : alive_) carrier->expect_end();
}

void CarrierPool::kill(int carrier) {
  if (const pid_t pid = alive_.at(carrier)->pid(); unreaped_.contains(pid)) ::kill(-pid, SIGKILL);
}

void CarrierPool::drop(int carrier) {
  if (!alive_.contains(carrier)) return;
  alive_.at(carrier)->hang_up();
  kill(carrier);
}

void CarrierPool::kill_all() {
  for (const auto& [number, _] : alive_) kill(number);
}

void CarrierPool::hang_up() {
  for (const auto& [number, carrier] : alive_) {
    if (!carrier->is_logged_in()) kill(number);
    carrier->hang_up();
  }
}

void CarrierPool::take(const process::Exit& exit) {
  if (!unreaped_.contains(exit.pid)) return;
  const int number = unreaped_.extract(exit.pid).mapped();
  alive_.at(number)->finish();
  // Behind the reports that were still in its pipe.
  boost::asio::post(site_.executor, [this, number, exit] {
    const std::string errors = just_ended_.emplace_back(std::move(alive_.extract(number).mapped()))->early_errors();
    handlers_.ended(number, exit.signal == 0 ? exit.code : idist::exit_codes::of_signal(exit.signal), errors);
  });
}

}  // namespace idistrun::remote
