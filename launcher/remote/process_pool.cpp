#include "launcher/remote/process_pool.hpp"

#include <fmt/format.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>
#include <csignal>
#include <deque>
#include <filesystem>
#include <utility>

#include "launcher/output/relay.hpp"
#include "launcher/process/spawn.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::remote {
namespace {

control::Binary own_binary(const std::string& version) {
  utsname system{};
  uname(&system);
  return {own_path(), process::read_file("/proc/self/exe", std::size_t{1} << 30), version,
          fmt::format("{} {}", system.sysname, system.machine)};
}

}  // namespace

std::string own_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

// Until its request is sent, what it writes is kept off the console.
struct RemoteProcess : std::enable_shared_from_this<RemoteProcess> {
  RemoteProcess(const boost::asio::any_io_executor& executor, const std::string& mark)
      : input(executor), out_filter(mark), err_filter(mark) {}

  void send_bytes(std::string bytes) {
    if (!input.is_open()) return;
    outbox.push_back(std::move(bytes));
    if (outbox.size() == 1) write();
  }

  void write() {
    const auto written = [self = shared_from_this()](boost::system::error_code error, std::size_t /*size*/) {
      if (error) return self->hang_up();
      self->outbox.pop_front();
      if (!self->outbox.empty()) self->write();
    };
    boost::asio::async_write(input, boost::asio::buffer(outbox.front()), written);
  }

  // The launchers at the other end then kill their workers, and exit.
  void hang_up() {
    boost::system::error_code ignored;
    input.close(ignored);
  }

  bool is_logged_in() const { return is_ready || has_request; }

  boost::asio::posix::stream_descriptor input;
  std::deque<std::string> outbox;  // the first is being written
  std::shared_ptr<output::Relay> out, err;
  control::ReportFilter out_filter, err_filter;
  pid_t pid = 0;
  bool has_binary = false;
  bool is_ready = false;
  bool has_request = false;
  std::string early_line;
  output::Tail early_errors;
};

ProcessPool::ProcessPool(const boost::asio::any_io_executor& executor, output::OutputSinks& sinks,
                         const job::RemoteSpec& spec, const std::string& version, rlimit open_files, Handlers handlers)
    : executor_(executor),
      sinks_(sinks),
      spec_(spec),
      open_files_(open_files),
      handlers_(std::move(handlers)),
      binary_(own_binary(version)) {}

void ProcessPool::spawn(int process, std::vector<std::string> words, const std::string& executable,
                        const cli::Environment& environment) {
  process::Pipe in = process::open_pipe(), out = process::open_pipe(), err = process::open_pipe();
  process::Command command{.executable = executable,
                           .arguments = std::move(words),
                           .input = in.read_end.get(),
                           .output = out.write_end.get(),
                           .error = err.write_end.get(),
                           .open_files = open_files_};
  for (const auto& [name, value] : environment) command.environment.push_back(fmt::format("{}={}", name, value));
  const auto relay = [&](process::Descriptor pipe, output::Console& console, auto filter) {
    auto made = std::make_shared<output::Relay>(
        executor_, sinks_, std::move(pipe),
        output::Relay::Plan{
            .console = &console, .prompts = is_interactive_, .intercept = std::bind_front(filter, this, process)});
    made->start();
    return made;
  };
  auto child = std::make_shared<RemoteProcess>(executor_, mark_);
  child->pid = process::spawn(command);
  child->input.assign(in.write_end.release());
  child->out = relay(std::move(out.read_end), sinks_.out(), &ProcessPool::filter_output);
  child->err = relay(std::move(err.read_end), sinks_.err(), &ProcessPool::filter_errors);
  unreaped_[child->pid] = process;
  alive_[process] = std::move(child);
}

std::string ProcessPool::filter_output(int process, std::string_view bytes) {
  RemoteProcess& child = *alive_.at(process);
  if (child.has_request) return spec_.uses_srun() ? take_reports(process, child.out_filter, bytes) : std::string(bytes);
  constexpr std::size_t longest_early_line = 1024;
  for (const char c : bytes) {
    if (c != '\n') {
      if (child.early_line.size() < longest_early_line) child.early_line += c;
      continue;
    }
    const std::string line = std::exchange(child.early_line, {});
    if (line == control::wants_binary && !std::exchange(child.has_binary, true)) child.send_bytes(binary_.content);
    if (line.starts_with(control::is_ready) && !std::exchange(child.is_ready, true)) {
      const auto facts = control::parse_facts(std::string_view(line).substr(control::is_ready.size()));
      boost::asio::post(executor_, std::bind_front(handlers_.ready, process, facts));
    }
  }
  return {};
}

std::string ProcessPool::filter_errors(int process, std::string_view bytes) {
  RemoteProcess& child = *alive_.at(process);
  if (child.has_request) return take_reports(process, child.err_filter, bytes);
  child.early_errors.add(bytes);
  return {};
}

std::string ProcessPool::take_reports(int process, control::ReportFilter& filter, std::string_view bytes) {
  std::vector<control::NodeReport> reports;
  std::string plain = filter.extract(bytes, reports);
  for (auto& report : reports) {
    if (report.kind == control::NodeReport::Kind::stream_end) plain += report.text;
    // After the bytes that came before it.
    boost::asio::post(executor_, std::bind_front(handlers_.report, process, std::move(report)));
  }
  return plain;
}

void ProcessPool::start_srun() {
  const control::NodeReport missing{
      control::NodeReport::Kind::gave_up, 0, idist::exit_codes::launcher_failure,
      "a node lacks " + binary_.path + "; put idistrun on a file system that all nodes share"};
  spawn(0, control::srun_command(spec_, binary_.path, encode(missing, mark_)), spec_.ssh_or_srun,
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
  request.mark = mark_;
  request.umask = static_cast<int>(umask(0777));  // it can only be read by setting it
  umask(*request.umask);
  request.is_interactive = is_interactive_;
  request.window = window();
  alive_.at(process)->has_request = true;
  send(process, {control::Frame::Kind::request, control::encode(request)});
}

// srun passes on whole lines, and so could not carry what is drawn on a terminal.
std::string ProcessPool::window() const {
  if (spec_.uses_srun() || !sinks_.out().is_terminal() || &sinks_.out() != &sinks_.err()) return {};
  return fmt::format("{} {}", sinks_.out().window_size().rows, sinks_.out().window_size().columns);
}

void ProcessPool::resize_terminals() {
  if (const std::string size = window(); !size.empty()) broadcast({control::Frame::Kind::window, size});
}

void ProcessPool::send(int process, const control::Frame& frame) {
  if (alive_.contains(process)) alive_.at(process)->send_bytes(encode(frame));
}

void ProcessPool::offer(int process, const control::Frame& frame) {
  constexpr std::size_t frames_waiting_limit = 1024;
  if (alive_.contains(process) && alive_.at(process)->outbox.size() < frames_waiting_limit) send(process, frame);
}

void ProcessPool::broadcast(const control::Frame& frame) {
  for (const auto& [process, child] : alive_) {
    if (child->has_request) send(process, frame);
  }
}

// Any bytes will do for a heartbeat, so they need not pile up behind a link that is down.
void ProcessPool::beat() {
  for (const auto& [process, child] : alive_) {
    if (child->is_logged_in() && child->outbox.empty()) send(process, {control::Frame::Kind::heartbeat});
  }
}

void ProcessPool::kill(int process) {
  if (const pid_t pid = alive_.at(process)->pid; unreaped_.contains(pid)) ::kill(-pid, SIGKILL);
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
  RemoteProcess& child = *alive_.at(number);
  child.hang_up();
  for (const auto& relay : {child.out, child.err}) relay->finish();
  // Behind the reports that were still in its pipe.
  boost::asio::post(executor_, [this, number, exit] {
    const std::string errors = alive_.extract(number).mapped()->early_errors.text();
    handlers_.ended(number, exit.signal == 0 ? exit.code : idist::exit_codes::of_signal(exit.signal), errors);
  });
}

}  // namespace idistrun::remote
