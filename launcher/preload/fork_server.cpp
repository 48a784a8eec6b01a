#include "launcher/preload/fork_server.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/post.hpp>
#include <cerrno>
#include <climits>
#include <csignal>
#include <utility>

#include "launcher/job/worker.hpp"
#include "launcher/output/message.hpp"
#include "launcher/preload/server_input.hpp"
#include "launcher/process/guardian.hpp"
#include "runtime/base/signal_names.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::preload {
namespace {

constexpr std::chrono::seconds fork_timeout{10};
constexpr std::chrono::seconds import_mentioned_after{60};
// Until then, the workers that have just started have better use for the CPUs.
constexpr std::chrono::milliseconds standby_after{100};
constexpr std::size_t message_limit = 1024;
constexpr std::size_t printed_limit = std::size_t{64} << 10;

// The first letter of a message from the server, as in fork_server.py. Both ends are always of one version.
enum Letter : char { importing = 'I', imported = 'R', forked = 'B', all_forked = 'D', refused = 'N' };

process::Spare outside_session(pid_t session) {
  return [session](const process::Vitals& child) { return session == 0 || child.session != session; };
}

// Otherwise something else has ended the process, and the module that it was importing is not to blame.
bool is_own_doing(const process::Exit& exit) {
  constexpr std::array signals{0, SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV};
  return std::ranges::find(signals, exit.signal) != signals.end();
}

}  // namespace

ForkServer::ForkServer(const boost::asio::any_io_executor& executor, const job::JobSpec& spec,
                       output::OutputSinks& sinks, events::Journal& journal)
    : spec_(spec),
      sinks_(sinks),
      journal_(journal),
      socket_(executor),
      alarm_(executor, [this] { on_alarm(); }),
      join_alarm_(executor, [this] { join_now(); }) {}

void ForkServer::start(const rlimit& open_files, std::function<void()> join) {
  join_ = std::move(join);
  if (!spec_.preload) return join_now();
  open_files_ = open_files;
  varying_ = job::shared_variables(spec_).varying;
  spawn();
  if (!is_running() || !spec_.rendezvous.is_elastic) return join_now();
  // The job may not have begun, and then the other nodes' time to wait for this one is running.
  const cli::Duration patience = spec_.rendezvous.join_timeout / 2;
  join_alarm_.set(net::Alarm::Time::clock::now() + std::min(patience, spec_.time_limit.value_or(patience)));
  mention_imports_later();
}

void ForkServer::join_now() {
  join_alarm_.set(std::nullopt);
  if (join_) std::exchange(join_, nullptr)();
}

void ForkServer::spawn() {
  try {
    archive_ = server_archive(spec_, left_out_);
    if (archive_->path().empty()) return give_up("this PID namespace has no /proc of its own");
    process::Command command = server_command(spec_, *archive_);
    process::Pipe ends = process::open_socket_pair(SOCK_SEQPACKET);
    const process::Descriptor null = process::open_null(), out = capture(job::Stream::out),
                              err = capture(job::Stream::err);
    command.input = null.get();
    command.output = out.get();
    command.error = err.get();
    command.fourth = ends.write_end.get();
    command.open_files = open_files_;
    socket_.assign(ends.read_end.release());
    pid_ = process::spawn(command);
  } catch (const std::system_error& error) {
    return give_up("cannot start the fork server: " + process::explain_shortage(error.code()));
  }
  state_ = State::importing;
  journal_.detail(fmt::format("the fork server is pid {}", pid_));
  listen();
}

process::Descriptor ForkServer::capture(job::Stream stream) {
  const bool is_out = stream == job::Stream::out;
  const output::Console& console = is_out ? sinks_.out() : sinks_.workers_err();
  const job::Redirection& route = spec_.output.route(0, stream);
  // A module may choose its colours when it is imported.
  const bool terminal = console.is_terminal() && route.to_console && !route.to_file && spec_.output.rank_folder.empty();
  process::Pipe pipe = terminal ? process::open_terminal_pipe() : process::open_pipe();
  process::set_window_size(pipe.read_end.get(), console.window_size().rows, console.window_size().columns);
  Capture& printed = printed_[is_out ? 0 : 1];
  printed.text.clear();
  const auto keep = [this, &printed](std::string_view bytes) {
    if (state_ == State::importing && printed.text.size() <= printed_limit) printed.text += bytes;
    return std::string();
  };
  printed.relay = std::make_shared<output::Relay>(socket_.get_executor(), sinks_, std::move(pipe.read_end),
                                                  output::Relay::Plan{.intercept = keep});
  printed.relay->start();
  return std::move(pipe.write_end);
}

void ForkServer::listen() {
  socket_.async_wait(boost::asio::posix::stream_descriptor::wait_read, [this](boost::system::error_code /*error*/) {
    read_messages();
    if (socket_.is_open()) listen();
    advance();
  });
}

void ForkServer::read_messages() {
  while (socket_.is_open()) {
    auto message = idist::unix_socket::receive(socket_.native_handle(), message_limit);
    if (!message) return;
    if (!message->text.empty()) {
      handle(std::move(*message));
      continue;
    }
    // Its exit will tell more.
    socket_.close();
    alarm_.set(net::Alarm::Time::clock::now() + fork_timeout);
  }
}

void ForkServer::handle(idist::unix_socket::Received message) {
  const char letter = message.text[0];
  const auto pid = cli::parse_integer(message.text.substr(1), 2, INT_MAX);
  if (letter == importing && state_ == State::importing) {
    on_importing(message.text.substr(1));
  } else if (letter == imported && state_ == State::importing) {
    state_ = State::ready;
    alarm_.set(std::nullopt);
  } else if (letter == forked && state_ == State::forking && pid && message.attached) {
    idle_forks_.push_back({*pid, std::move(message.attached)});
    alarm_.set(net::Alarm::Time::clock::now() + fork_timeout);
  } else if (letter == all_forked && state_ == State::forking) {
    state_ = State::ready;
    alarm_.set(std::nullopt);
    // To ask again for a generation that waits could go on without end.
    if (launch_ && std::ssize(idle_forks_) < spec_.workers) give_up("a forked process has died");
  } else if (letter == forked && !message.attached) {
    give_up(process::explain_shortage(std::make_error_code(std::errc::too_many_files_open)));
  } else {
    refuse(letter == refused ? message.text.substr(1) : "an import has written to descriptor 3");
  }
}

// The server waits for the answer, so all that it has printed is from earlier imports.
void ForkServer::on_importing(const std::string& module) {
  for (const Capture& printed : printed_) printed.relay->drain();
  if (printed_[0].text.size() > printed_limit || printed_[1].text.size() > printed_limit) {
    return refuse(fmt::format("the imports print more than {} KiB", printed_limit >> 10) + during_import());
  }
  module_ = module;
  idist::unix_socket::send(socket_.native_handle(), "G");
}

std::string ForkServer::during_import() const { return module_.empty() ? "" : " during the import of " + module_; }

void ForkServer::mention_imports_later() {
  if (state_ == State::importing && socket_.is_open() && (launch_ || join_)) {
    alarm_.set(net::Alarm::Time::clock::now() + import_mentioned_after);
  }
}

void ForkServer::on_alarm() {
  if (state_ == State::importing && socket_.is_open()) {
    return journal_.warn(fmt::format("the workers still wait for the fork server on {} (pid {}) to import {}",
                                     spec_.hostname, pid_, module_.empty() ? "modules" : module_));
  }
  if (state_ == State::ready && socket_.is_open()) return request_forks();
  if (!is_running()) return;
  give_up(fmt::format("the fork server on {} (pid {}) does not answer", spec_.hostname, pid_));
  advance();
}

void ForkServer::prepare(std::function<void()> launch) {
  launch_ = std::move(launch);
  mention_imports_later();
  advance();
}

void ForkServer::request_forks() {
  const auto wanted = spec_.workers - std::ssize(idle_forks_);
  if (state_ != State::ready || wanted == 0) return;
  state_ = State::forking;
  alarm_.set(net::Alarm::Time::clock::now() + fork_timeout);
  // If this fails, the server's exit or the alarm follows.
  if (socket_.is_open()) idist::unix_socket::send(socket_.native_handle(), std::to_string(wanted));
}

void ForkServer::advance() {
  if (state_ == State::ready || state_ == State::absent) join_now();
  if (!launch_) return;
  request_forks();
  if (state_ != State::ready && state_ != State::absent) return;
  stop_waiting();
  if (state_ == State::ready && socket_.is_open() && (spec_.max_restarts > 0 || spec_.rendezvous.is_elastic)) {
    alarm_.set(net::Alarm::Time::clock::now() + standby_after);
  }
}

bool ForkServer::stop_waiting() {
  if (!launch_) return false;
  if (state_ == State::importing && socket_.is_open()) alarm_.set(std::nullopt);
  std::exchange(launch_, nullptr)();
  return true;
}

// Does to the idle fork what spawn() does to a new process. Returns what went wrong, or nothing.
std::optional<std::string> ForkServer::make_worker(const IdleFork& idle, process::Command command) const {
  // The fork has the interpreter's arguments and the shared variables already. COLUMNS depends on the worker's tag.
  command.arguments.erase(command.arguments.begin(),
                          command.arguments.begin() + static_cast<std::ptrdiff_t>(spec_.preload->first_argument));
  std::erase_if(command.environment, [this](const std::string& entry) {
    const std::string name = entry.substr(0, entry.find('='));
    return !varying_.contains(name) && name != "COLUMNS";
  });
  const process::Descriptor request = write_request(command, printed_[0].text, printed_[1].text);
  std::vector attached{request.get(), command.input, command.output, command.error};
  if (command.fourth >= 0) attached.push_back(command.fourth);
  if (!idist::unix_socket::send(idle.socket.get(), "O", attached)) return "a forked process has died";
  // This holds up the agent, and so its heartbeats.
  const auto timeout = std::min<cli::Duration>(fork_timeout, spec_.rendezvous.node_timeout / 2);
  pollfd answer{.fd = idle.socket.get(), .events = POLLIN};
  while (poll(&answer, 1, static_cast<int>(timeout / std::chrono::milliseconds(1))) < 0 && errno == EINTR) {
  }
  const auto message = idist::unix_socket::receive(idle.socket.get(), message_limit);
  if (!message) {
    // Its socket is open, so the pid is still its own.
    kill(idle.pid, SIGKILL);
    return "a forked process does not answer";
  }
  if (message->text == "R") return std::nullopt;
  return message->text.empty() ? "a forked process has died" : message->text.substr(1);
}

std::optional<pid_t> ForkServer::fork_worker(const process::Command& command) {
  for (const std::string& line : std::exchange(omissions_, {})) journal_.announce(output::one_line(line));
  if (state_ == State::ready && !idle_forks_.empty()) {
    const IdleFork idle = std::move(idle_forks_.front());
    idle_forks_.pop_front();
    const auto trouble = make_worker(idle, command);
    if (!trouble) return idle.pid;
    give_up(*trouble);
  }
  // Only now, since a scheduler's signal that ends the job ends the server too.
  if (!refusal_.empty()) journal_.announce(job::preload_refusal(output::one_line(std::exchange(refusal_, {}))));
  return std::nullopt;
}

void ForkServer::note(const process::Exit& exit) {
  if (pid_ == 0) return;
  // What a process has said comes before its exit.
  read_messages();
  std::erase_if(idle_forks_, [&](const IdleFork& idle) { return idle.pid == exit.pid; });
  if (exit.pid == pid_ && is_running() && state_ != State::replacing) {
    const std::string reason =
        fmt::format("the fork server on {} (pid {}) {}{}", spec_.hostname, pid_,
                    exit.signal != 0 ? "was killed by " + std::string(idist::signal_name(exit.signal))
                                     : fmt::format("exited with code {}", exit.code),
                    during_import());
    is_own_doing(exit) ? refuse(reason) : give_up(reason);
  }
  if (exit.pid == pid_) pid_ = 0;
  // Not from here, since the caller is in the midst of reaping.
  boost::asio::post(socket_.get_executor(), [this] {
    if (state_ == State::replacing && pid_ == 0) {
      alarm_.set(std::nullopt);
      spawn();
      mention_imports_later();
    }
    advance();
  });
}

process::Spare ForkServer::own() const {
  if (!is_running()) return nullptr;
  return [session = pid_](const process::Vitals& child) { return child.session == session; };
}

void ForkServer::refuse(const std::string& reason) {
  // A server has no reason of its own if the earlier ones have left it nothing to import.
  if (reason.empty() && !omissions_.empty()) {
    omissions_.pop_back();
    return give_up(last_cause_);
  }
  if (module_.empty() || std::ranges::find(left_out_, module_) != left_out_.end()) return give_up(reason);
  omissions_.push_back(fmt::format("not preloading {}: {}", module_, reason));
  left_out_.push_back(std::exchange(module_, {}));
  last_cause_ = reason;
  end_server();
  state_ = State::replacing;
  alarm_.set(net::Alarm::Time::clock::now() + fork_timeout);
}

void ForkServer::give_up(const std::string& reason) {
  refusal_ = reason;
  end_server();
  state_ = State::absent;
}

void ForkServer::end_server() {
  for (const process::Vitals& each : process::descendants(outside_session(pid_))) kill(each.pid, SIGKILL);
  alarm_.set(std::nullopt);
  idle_forks_.clear();
  socket_.close();
  for (const Capture& printed : printed_) {
    if (printed.relay) printed.relay->close();
  }
}

void ForkServer::close() {
  launch_ = join_ = nullptr;
  if (is_running()) give_up({});
  if (pid_ != 0) process::kill_descendants(process::kill_timeout, outside_session(pid_));
}

}  // namespace idistrun::preload
