#include "launcher/agent/front.hpp"

#include <fmt/format.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <filesystem>
#include <utility>

#include "launcher/agent/carrier.hpp"
#include "launcher/agent/front_input.hpp"
#include "launcher/agent/journal.hpp"
#include "launcher/agent/signal_watch.hpp"
#include "launcher/agent/supervise.hpp"
#include "launcher/placement/outcome.hpp"
#include "rendezvous/membership/liveness.hpp"
#include "runtime/contract/exit_codes.hpp"

namespace idistrun::agent {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using placement::Frame;
using placement::Report;

// Few enough for a jump host, whose sshd starts to drop callers at ten that have not logged in yet.
constexpr int logins_at_once = 10;
constexpr auto hang_up_patience = 3s;

std::string own_path() { return std::filesystem::read_symlink("/proc/self/exe"); }

placement::Binary own_binary(const std::string& version) {
  utsname system{};
  uname(&system);
  return {own_path(), process::read_file("/proc/self/exe", std::size_t{1} << 30), version,
          fmt::format("{} {}", system.sysname, system.machine)};
}

class Front {
 public:
  Front(const boost::asio::any_io_executor& executor, const job::FrontSpec& spec, const std::string& version,
        process::AgentLines lines)
      : spec_(spec),
        binary_(own_binary(version)),
        script_(placement::bootstrap_script(binary_)),
        outlets_(executor, [this](const std::string& text) { journal_.warn(text); }),
        journal_(spec.first, outlets_, -1),
        site_{executor,
              outlets_,
              binary_,
              placement::make_mark(spec.id),
              process::is_interactive(STDIN_FILENO),
              [this] { advance(); },
              [this](const Report& report) { hear(report); }},
        outcome_(spec),
        alarm_(executor, [this] { beat(); }),
        signals_(executor, std::move(lines),
                 {.signal = [this](int signal, bool /*delivered*/) { on_signal(signal); },
                  .guardian_died = [this] { abandon(); }}) {}

  void start() {
    if (spec_.nodes.empty()) {
      const Report missing{Report::Kind::gave_up, 0, idist::exit_codes::launcher_failure,
                           "a node lacks " + binary_.path + "; put idistrun on a file system that all nodes share"};
      carry(placement::srun_command(spec_, binary_.path, encode(missing, site_.mark)), spec_.carrier,
            placement::srun_environment(spec_.environment));
      send_orders();
    }
    advance();
    beat();
  }

 private:
  void carry(std::vector<std::string> words, const std::string& executable, const job::Environment& environment) {
    process::Command command{.executable = executable, .arguments = std::move(words), .open_files = open_files_};
    for (const auto& [name, value] : environment) command.environment.push_back(fmt::format("{}={}", name, value));
    const Carrier& carrier = carriers_.emplace_back(site_, std::move(command));
    alive_[carrier.pid()] = static_cast<int>(carriers_.size()) - 1;
  }

  void call_host(const job::FrontSpec::Node& node) {
    if (node.is_local) {
      job::Environment environment = spec_.environment;
      environment.erase("SSH_CONNECTION");
      return carry({"idistrun", std::string(placement::from_front)}, binary_.path, environment);
    }
    journal_.detail("starting on " + node.host.name + " through ssh");
    carry(placement::ssh_command(spec_, node.host, script_), spec_.carrier, spec_.environment);
    carriers_.back().send_bytes(binary_.path.substr(0, binary_.path.find('\n')) + "\n");
  }

  std::vector<int> logging_in() const {
    std::vector<int> indices;
    for (const auto& [_, index] : alive_) {
      if (!carriers_[index].whereabouts() && !carriers_[index].is_ordered()) indices.push_back(index);
    }
    return indices;
  }

  // No node gets its order until all are ready, and a failed login lets those under way report theirs.
  void advance() {
    if (ending_) return;
    for (auto waiting = std::ssize(logging_in());
         !outcome_.is_doomed() && carriers_.size() < spec_.nodes.size() && waiting < logins_at_once; ++waiting) {
      call_host(spec_.nodes[carriers_.size()]);
    }
    if (!logging_in().empty()) return;
    if (alive_.empty() || outcome_.is_doomed()) return hang_up();
    if (!input_) send_orders();
  }

  void send_orders() {
    for (int index = 0; index < std::ssize(carriers_); ++index) {
      job::Order order = spec_.nodes.empty()
                             ? spec_.order
                             : job::order_for(spec_, index,
                                              placement::ways_to_first(spec_, *carriers_[0].whereabouts(),
                                                                       *carriers_[index].whereabouts()));
      order.mark = site_.mark;
      order.is_interactive = site_.prompts;
      carriers_[index].send_order(order);
    }
    input_.emplace(site_.executor, spec_, [this](int carrier, const Frame& frame) { carriers_[carrier].send(frame); });
  }

  void hear(const Report& report) {
    if (report.kind == Report::Kind::took_input) return input_->took(report.node);
    if (const auto message = outcome_.hear(report); message && !ending_) journal_.say(*message);
    if (outcome_.is_doomed()) advance();
  }

  void on_signal(int signal) {
    if (signal == SIGCHLD) return reap();
    const bool stops = spec_.first.stop_signals.contains(signal);
    if (stops) {
      const bool kills = std::exchange(interrupted_, true) && signal == SIGINT;
      const auto patience = kills ? job::Duration(2 * hang_up_patience) : spec_.first.grace + node_timeout();
      give_up_at_ = std::min(give_up_at_, Clock::now() + patience);
    }
    if (stops && finished_) return flush();
    if (stops && !outcome_.has_started()) {
      outcome_.interrupt(signal);
      return hang_up();
    }
    if (!input_ || signal == SIGWINCH) return;
    // The job passes those on by itself, and would take a copy that a slow link brings for a second signal.
    const bool once = !stops && signal != SIGTSTP && signal != SIGCONT;
    const Frame frame{once ? Frame::Kind::signal_first : Frame::Kind::signal, {static_cast<char>(signal)}};
    for (Carrier& carrier : carriers_) carrier.send(frame);
  }

  void reap() {
    while (const auto exit = process::reap_one()) {
      if (!alive_.contains(exit->pid)) continue;
      carriers_[alive_.at(exit->pid)].finish();
      // Behind the reports that were still in its pipe.
      boost::asio::post(site_.executor, [this, exit = *exit] { conclude(exit); });
    }
  }

  void conclude(const process::Exit& exit) {
    const int index = alive_.extract(exit.pid).mapped();
    const Carrier& carrier = carriers_[index];
    const int code = exit.signal == 0 ? exit.code : idist::exit_codes::of_signal(exit.signal);
    if (ending_) return alive_.empty() ? finish() : void();
    if (!carrier.is_ordered()) {
      outcome_.fail(placement::explain_ssh(spec_, spec_.nodes[index].host, code, carrier.early_errors()));
    } else if (const auto warning = outcome_.carrier_ended(index, code)) {
      journal_.warn(*warning);
    }
    if (input_) input_->forget(index);
    advance();
  }

  job::Duration node_timeout() const { return spec_.first.rendezvous.node_timeout; }

  void beat() {
    const auto now = Clock::now();
    alarm_.set(now + membership::Liveness(node_timeout()).interval());
    if (ending_) {
      if (now < *ending_) return;
      for (const auto& [pid, _] : alive_) kill(-pid, SIGKILL);
      return;
    }
    // A node that is stuck may keep its carrier alive. But while our reader is behind, any node may be waiting for it.
    if (!outcome_.has_failed() || outlets_.out().is_full() || outlets_.err().is_full()) failed_since_ = now;
    if (now > give_up_at_ || now > failed_since_ + node_timeout()) {
      outcome_.give_up();
      return hang_up();
    }
    for (Carrier& carrier : carriers_) {
      if (carrier.whereabouts() || carrier.is_ordered()) carrier.send({Frame::Kind::heartbeat});
    }
    const std::vector<int> waiting = input_ ? std::vector<int>() : logging_in();
    if (waiting.empty()) return;
    const std::string who =
        spec_.nodes[waiting[0]].host.name + (waiting.size() > 1 ? fmt::format(" and {} more", waiting.size() - 1) : "");
    if (const auto left = began_ + spec_.first.rendezvous.join_timeout - now; left <= 0s) {
      outcome_.fail(
          fmt::format("ssh to {} did not start idistrun in time; see that it logs in without a question, or "
                      "raise --start-timeout",
                      who));
      hang_up();
    } else if (now >= next_report_) {
      next_report_ = now + 2 * (now - began_);
      journal_.warn(fmt::format("waiting for ssh to {}", who));
    }
  }

  void hang_up() {
    if (ending_) return;
    ending_ = Clock::now() + hang_up_patience;
    for (const int index : logging_in()) kill(-carriers_[index].pid(), SIGKILL);
    for (Carrier& carrier : carriers_) carrier.hang_up();
    if (alive_.empty()) finish();
  }

  // Killing srun at once would leave its tasks to notice the silence, a minute later.
  void abandon() {
    abandoned_ = true;
    hang_up();
    if (finished_) finish();
  }

  void finish() {
    if (input_) input_->stop();
    if (abandoned_) {
      process::kill_descendants(process::kill_patience);
      std::exit(idist::exit_codes::launcher_failure);
    }
    finished_ = outcome_.result();
    alarm_.set(std::nullopt);
    if (!finished_->text.empty()) journal_.say(finished_->text, true);
    flush();
  }

  void flush() {
    const bool patient =
        !interrupted_ && (finished_->code == 0 || isatty(STDIN_FILENO) || outlets_.err().is_terminal());
    outlets_.flush(patient, [this] { std::exit(finished_->code); });
  }

  const job::FrontSpec& spec_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point next_report_ = began_ + 3s;
  rlimit open_files_ = process::raise_open_file_limit();
  placement::Binary binary_;
  std::string script_;
  Outlets outlets_;
  Journal journal_;
  Carrier::Site site_;
  placement::Outcome outcome_;
  std::deque<Carrier> carriers_;  // by node, or the one srun
  std::map<pid_t, int> alive_;
  std::optional<FrontInput> input_;  // once the orders are out
  net::Alarm alarm_;
  SignalWatch signals_;
  bool interrupted_ = false;
  bool abandoned_ = false;
  Clock::time_point failed_since_ = began_;
  Clock::time_point give_up_at_ = Clock::time_point::max();
  std::optional<Clock::time_point> ending_;  // when carriers that are still there get killed
  std::optional<placement::Outcome::Result> finished_;
};

}  // namespace

void run_front(const job::FrontSpec& spec, const std::string& version, process::AgentLines lines) {
  std::optional<boost::asio::io_context> loop;
  std::optional<Front> front;
  try {
    loop.emplace(1);
    front.emplace(loop->get_executor(), spec, version, std::move(lines));
    front->start();
    loop->run();
  } catch (const std::exception& error) {
    complain(explain(error));
  }
  std::exit(idist::exit_codes::launcher_failure);
}

std::string describe_carriers(const job::FrontSpec& spec) {
  if (spec.nodes.empty())
    return "started by: " + job::shell_line(placement::srun_command(spec, own_path(), "...")) + "\n";
  std::string text;
  for (const job::FrontSpec::Node& node : spec.nodes) {
    const std::string command = job::shell_line(placement::ssh_command(spec, node.host, "..."));
    text += fmt::format("{} is started {}\n", node.host.name, node.is_local ? "here" : "by: " + command);
  }
  return text;
}

}  // namespace idistrun::agent
