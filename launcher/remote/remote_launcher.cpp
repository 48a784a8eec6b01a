#include "launcher/remote/remote_launcher.hpp"

#include <fmt/format.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <filesystem>
#include <utility>

#include "launcher/events/journal.hpp"
#include "launcher/input/input_source.hpp"
#include "launcher/output/message.hpp"
#include "launcher/process/signal_watch.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/remote/fleet.hpp"
#include "launcher/remote/host_discovery.hpp"
#include "launcher/remote/log_copy.hpp"
#include "launcher/remote/outcome.hpp"
#include "launcher/remote/process_pool.hpp"
#include "launcher/remote/status_relay.hpp"
#include "launcher/tunnel/reception.hpp"
#include "launcher/tunnel/tunnels.hpp"
#include "rendezvous/protocol/json.hpp"
#include "rendezvous/session/liveness.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/variables.hpp"

namespace idistrun::remote {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using control::Frame;
using control::NodeReport;

constexpr auto hang_up_timeout = 3s;

class RemoteLauncher {
 public:
  RemoteLauncher(const boost::asio::any_io_executor& executor, const job::RemoteSpec& spec, const std::string& version,
                 process::AgentPipes pipes)
      : executor_(executor),
        spec_(spec),
        sinks_(executor, [this](const std::string& text) { journal_.warn(text); }),
        journal_(spec.first, sinks_, -1),
        log_copy_(spec, sinks_),
        processes_(executor, sinks_, spec, version, open_files_,
                   {.ready = std::bind_front(&RemoteLauncher::on_ready, this),
                    .report = std::bind_front(&RemoteLauncher::hear, this),
                    .ended = std::bind_front(&RemoteLauncher::conclude, this)}),
        status_(executor, spec, journal_, sinks_, processes_),
        outcome_(spec),
        input_(executor, [this](int process,
                                const control::Input& input) { processes_.send(process, control::as_frame(input)); }),
        tunnels_(executor,
                 [this](int process, const control::TunnelPacket& packet) {
                   processes_.send(process, {Frame::Kind::tunnel, encode(packet)});
                 }),
        reception_(spec.first, sinks_, journal_, input_, [this] { abandon(); }),
        alarm_(executor, [this] { beat(); }),
        signals_(executor, std::move(pipes),
                 {.signal = [this](int signal, bool /*delivered*/) { on_signal(signal); },
                  .guardian_died = [this] { abandon(); },
                  .takes_ctrl_c = [this] { return !interrupted_ && reception_.interrupt_debugger(); }}) {}

  // Our exit runs no destructors.
  void remove_files() { log_copy_.remove_marker(); }

  void start() {
    if (spec_.uses_srun()) {
      processes_.start_srun();
      perform(Fleet::SendRequest{0, spec_.request});
    } else {
      fleet_.emplace(spec_, Clock::now());
    }
    if (spec_.discovery) {
      discovery_.emplace(executor_, sinks_, spec_, open_files_,
                         HostDiscovery::Handlers{.listed = std::bind_front(&RemoteLauncher::on_list, this),
                                                 .failed = std::bind_front(&RemoteLauncher::on_bad_list, this)});
    }
    beat();
  }

 private:
  // A failed login lets those under way report theirs.
  void advance() {
    if (ending_) return;
    if (fleet_) {
      if (outcome_.is_doomed()) fleet_->close();
      for (const Fleet::Action& action : fleet_->advance(Clock::now())) {
        std::visit([this](const auto& each) { perform(each); }, action);
      }
    }
    const bool is_exhausted = fleet_ ? fleet_->is_exhausted() : processes_.is_empty();
    if (is_exhausted || (outcome_.is_doomed() && !(fleet_ && fleet_->is_logging_in()))) hang_up();
  }

  void perform(const Fleet::Connect& action) {
    if (!action.node.is_local) journal_.detail("starting on " + action.node.host.name + " through ssh");
    try {
      processes_.connect(action.process, action.node);
    } catch (const std::system_error& error) {
      // That must not end a job which runs on other hosts.
      boost::asio::post(executor_, [this, process = action.process, reason = process::explain(error)] {
        conclude(process, idist::exit_codes::launcher_failure, reason);
      });
    }
  }
  void perform(const Fleet::SendRequest& action) {
    processes_.send_request(action.process, action.request);
    has_sent_requests_ = true;
  }
  void perform(const Fleet::Dismiss& action) {
    processes_.send(action.process, {Frame::Kind::signal, {char{SIGTERM}}});
  }
  void perform(const Fleet::Drop& action) { processes_.drop(action.process); }
  void perform(const Fleet::Warn& action) { journal_.warn(action.text); }
  void perform(const Fleet::Fail& action) { outcome_.fail(action.text); }

  void on_list(std::vector<job::RemoteSpec::Node> hosts) {
    fleet_->list(std::move(hosts));
    advance();
  }

  void on_bad_list(const std::string& reason, bool is_first_run, int exit_code) {
    is_first_run ? outcome_.fail(reason, exit_code) : journal_.warn(reason + "; its last list stays in force");
    advance();
  }

  void on_ready(int process, const control::RemoteFacts& facts) {
    if (fleet_) fleet_->ready(process, facts);
    advance();
  }

  void hear(int process, const NodeReport& report) {
    if (report.kind == NodeReport::Kind::input_progress) {
      if (const auto progress = control::decode_progress(report.text)) input_.hear(report.node, process, *progress);
      return;
    }
    if (report.kind == NodeReport::Kind::tunnel) {
      const auto packet = control::decode_packet(report.text);
      if (auto visitor = packet ? tunnels_.hear(process, *packet) : std::nullopt) reception_.admit(std::move(*visitor));
      return;
    }
    if (report.kind == NodeReport::Kind::writing_state) {
      failed_since_ = Clock::now();
      if (!is_hurried_) give_up_at_ = std::max(give_up_at_, Clock::now() + node_timeout());
      return;
    }
    if (report.kind == NodeReport::Kind::event) return log_copy_.append(report.text);
    status_.hear(process, report);
    if (fleet_) fleet_->hear(process, report, Clock::now());
    if (const auto message = outcome_.hear(report, process); message && !ending_)
      journal_.log(events::LogLevel::error, *message);
    if (report.kind == NodeReport::Kind::stream_end && outcome_.has_all_output(report.node)) release(report.node);
    if (outcome_.is_doomed()) advance();
  }

  // Several at a time, since srun copies each frame to every node.
  void release(int node) {
    const auto send = [this] { processes_.broadcast({Frame::Kind::release, std::exchange(released_, {})}); };
    if (released_.empty()) boost::asio::post(executor_, send);
    released_ += fmt::format(" {} ", node);
  }

  void on_signal(int signal) {
    if (signal == SIGCHLD) return reap();
    if (signal == SIGWINCH) return processes_.resize_terminals();
    const bool stops = spec_.first.stop_signals.contains(signal);
    if (stops) {
      sinks_.hear_stop_signal(signal);
      const bool kills = std::exchange(interrupted_, true) && signal == SIGINT;
      is_hurried_ |= kills;
      const auto timeout = kills ? cli::Duration(2 * hang_up_timeout) : spec_.first.grace + node_timeout();
      give_up_at_ = std::min(give_up_at_, Clock::now() + timeout);
    }
    if (stops && finished_) return;
    if (stops && !outcome_.has_started()) {
      outcome_.interrupt(signal);
      return hang_up();
    }
    if (signal == SIGUSR1 && !outcome_.has_started()) {
      outcome_.pause();
      if (!has_sent_requests_) return hang_up();
      // Workers may be running whose node's report is still on its way.
      pause_by_ = std::min(pause_by_, Clock::now() + hang_up_timeout);
      if (fleet_) fleet_->close();
    }
    if (stops && fleet_) fleet_->close();
    if (!has_sent_requests_) return;
    // The job passes those on by itself, and would take a copy that a slow link brings for a second signal.
    // But in an elastic job, no one node is sure to be there.
    const bool once = !stops && signal != SIGTSTP && signal != SIGCONT && !spec_.first.rendezvous.is_elastic;
    processes_.broadcast({once ? Frame::Kind::signal_first : Frame::Kind::signal, {static_cast<char>(signal)}});
  }

  void reap() {
    while (const auto exit = process::reap_one()) {
      if (!discovery_ || !discovery_->take(*exit)) processes_.take(*exit);
    }
  }

  void conclude(int process, int code, const std::string& errors) {
    status_.ended(process);
    tunnels_.close_all(process);
    if (ending_) return processes_.is_empty() && !finished_ ? finish() : void();
    if (fleet_) fleet_->ended(process, code, errors, Clock::now());
    if (has_sent_requests_) {
      if (const auto warning = outcome_.process_ended(process, code)) journal_.warn(*warning);
    }
    advance();
  }

  cli::Duration node_timeout() const { return spec_.first.rendezvous.node_timeout; }

  void beat() {
    const auto now = Clock::now();
    alarm_.set(now + membership::Liveness(node_timeout()).interval());
    if (ending_) return now < *ending_ ? void() : processes_.kill_all();
    if (now > pause_by_ && !outcome_.has_started()) return hang_up();
    // A stuck node can keep its ssh or srun alive. But while our reader is behind, a node may just be waiting for that.
    const bool is_behind = sinks_.is_holding_back();
    if (!outcome_.has_failed() || is_behind) failed_since_ = now;
    if (!outcome_.has_verdict() || is_behind) over_since_ = now;
    // One node runs that command after its verdict.
    const auto& on_failure = spec_.first.policy.on_failure;
    const cli::Duration reporting = on_failure && outcome_.has_failed() ? on_failure->timeout : cli::Duration();
    if (fleet_ && spec_.first.rendezvous.is_elastic && now > over_since_ + hang_up_timeout + reporting)
      fleet_->drop_idle();
    if (now > give_up_at_ || now > failed_since_ + node_timeout() + reporting) {
      outcome_.give_up();
      return hang_up();
    }
    processes_.beat();
    advance();
  }

  void hang_up() {
    if (ending_) return;
    ending_ = Clock::now() + hang_up_timeout;
    if (discovery_) discovery_->stop();
    processes_.hang_up();
    if (processes_.is_empty()) finish();
  }

  // Killing srun at once would leave its tasks to notice the silence, a minute later.
  void abandon() {
    abandoned_ = true;
    hang_up();
    if (finished_) finish();
  }

  void finish() {
    input_.stop();
    remove_files();
    if (abandoned_) {
      process::kill_descendants(process::kill_timeout);
      std::exit(idist::exit_codes::launcher_failure);
    }
    finished_ = outcome_.result();
    reception_.close(finished_->rank, finished_->text);
    alarm_.set(std::nullopt);
    if (!finished_->text.empty()) journal_.log(events::LogLevel::critical, finished_->text);
    if (finished_->rank) pass_on_error_file();
    journal_.close(finished_->code, [](int code) { std::exit(code); });
  }

  // A node that shares the file has written the worker's own record there.
  void pass_on_error_file() {
    const char* path = std::getenv(idist::variables::error_file);
    if (std::error_code ignored; path == nullptr || *path == '\0' || std::filesystem::exists(path, ignored)) return;
    sinks_.files().write(std::make_shared<output::Destination>(path, output::Destination::Mode::replace),
                         membership::wire::json_text(nlohmann::json{{"message", {{"message", finished_->text}}}}));
  }

  boost::asio::any_io_executor executor_;
  const job::RemoteSpec& spec_;
  rlimit open_files_ = process::raise_open_file_limit();
  output::OutputSinks sinks_;
  events::Journal journal_;
  LogCopy log_copy_;
  ProcessPool processes_;
  StatusRelay status_;
  JobOutcome outcome_;
  std::optional<Fleet> fleet_;  // for ssh
  std::optional<HostDiscovery> discovery_;
  input::InputSource input_;
  tunnel::Tunnels tunnels_;
  tunnel::Reception reception_;
  net::Alarm alarm_;
  process::SignalWatch signals_;
  std::string released_;  // the payload of the next release
  bool has_sent_requests_ = false;
  bool interrupted_ = false;
  bool abandoned_ = false;
  Clock::time_point failed_since_ = Clock::now();
  Clock::time_point over_since_ = Clock::now();
  Clock::time_point give_up_at_ = Clock::time_point::max();
  Clock::time_point pause_by_ = Clock::time_point::max();
  bool is_hurried_ = false;
  std::optional<Clock::time_point> ending_;  // when remote processes that are still there get killed
  std::optional<JobOutcome::Result> finished_;
};

}  // namespace

void run_remote_launcher(const job::RemoteSpec& spec, const std::string& version, process::AgentPipes pipes) {
  std::optional<boost::asio::io_context> loop;
  std::optional<RemoteLauncher> launcher;
  try {
    loop.emplace(1);
    launcher.emplace(loop->get_executor(), spec, version, std::move(pipes));
    launcher->start();
    loop->run();
  } catch (const std::exception& error) {
    output::complain(process::explain(error));
    if (launcher) launcher->remove_files();
  }
  std::exit(idist::exit_codes::launcher_failure);
}

std::string describe_commands(const job::RemoteSpec& spec) {
  std::string text;
  if (spec.uses_srun()) {
    for (const auto& [name, value] : control::srun_variables(spec)) text += fmt::format("{}={} ", name, value);
    return "started by: " + text + cli::shell_line(control::srun_command(spec, own_path(), "...")) + "\n";
  }
  for (const job::RemoteSpec::Node& node : spec.nodes) {
    const std::string command = cli::shell_line(control::ssh_command(spec, node.host, "..."));
    text += fmt::format("{} is started {}\n", node.host.name, node.is_local ? "here" : "by: " + command);
  }
  return text;
}

}  // namespace idistrun::remote
