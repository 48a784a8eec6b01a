#include "launcher/agent/agent.hpp"

#include <unistd.h>

#include <boost/asio/io_context.hpp>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "launcher/agent/control_connection.hpp"
#include "launcher/agent/job_store.hpp"
#include "launcher/agent/rendezvous_settings.hpp"
#include "launcher/diagnosis/last_words.hpp"
#include "launcher/inspect/inspection.hpp"
#include "launcher/monitor/health_port.hpp"
#include "launcher/output/message.hpp"
#include "launcher/policy/failure_command.hpp"
#include "launcher/policy/health_check.hpp"
#include "launcher/process/signal_watch.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/state/keeper.hpp"
#include "launcher/tunnel/reception.hpp"
#include "launcher/tunnel/tunnels.hpp"
#include "launcher/workers/preflight.hpp"
#include "launcher/workers/stay_behind.hpp"
#include "launcher/workers/worker_group.hpp"
#include "rendezvous/net/driver.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/signal_names.hpp"
#include "runtime/base/variables.hpp"

namespace idistrun::agent {
namespace {

using idist::exit_codes::launcher_failure;

constexpr int descriptors_per_worker = 6;

class Agent {
 public:
  Agent(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, process::AgentPipes pipes, int events)
      : executor_(executor),
        spec_(spec),
        sinks_(executor, warner()),
        journal_(spec, sinks_, events),
        fork_server_(executor, spec, sinks_, journal_),
        input_(executor, spec, journal_),
        tunnels_(executor,
                 [this](int /*process*/, const control::TunnelPacket& packet) {
                   journal_.upstream().send(control::NodeReport::Kind::tunnel, encode(packet));
                 }),
        reception_(spec, sinks_, journal_, input_.own_stdin(), [this] { abandon(); }),
        keeper_(executor, spec, journal_, [this](membership::Note note) { handle(std::move(note)); }),
        workers_({executor, spec, sinks_, journal_, open_files_, fork_server_, input_},
                 {.failed = [this](bool certain) { handle(membership::WorkerFailed{certain}); },
                  .gone = [this](const membership::Evidence& evidence,
                                 bool lingers) { handle(membership::WorkersGone{evidence, lingers}); },
                  .began_mpi = [this] { inspection_.watch_mpi_init(); },
                  .exited = [this](int rank) { keeper_.note_exit(rank); }}),
        inspection_(
            executor, spec, journal_, workers_, [this](membership::Note note) { handle(std::move(note)); },
            std::bind_front(&Agent::pass_on, this)),
        store_(executor, spec,
               {.port = [this] { return driver_.store_port(); },
                .send = [this](membership::Note note) { handle(std::move(note)); },
                .warn = warner()}),
        driver_(executor, driver_settings(spec), open_registry(executor, spec, registry_timing(spec)),
                {.action = std::bind_front(&Agent::dispatch, this),
                 .store_client = [this](net::Socket socket) { store_.accept(std::move(socket)); }}),
        signals_(executor, std::move(pipes),
                 {.signal = [this](int signal, bool delivered) { on_signal(signal, delivered); },
                  .guardian_died = [this] { abandon(); },
                  .takes_ctrl_c = [this] { return !workers_.is_stopping() && reception_.interrupt_debugger(); }}) {}

  void start() {
    inspection_.serve_state(keeper_);
    journal_.emit(
        events::Launched{spec_.program.name, spec_.workers, spec_.rendezvous.min_nodes, spec_.rendezvous.max_nodes});
    if (spec_.control) {
      control_.emplace(executor_, spec_, input_,
                       ControlConnection::Handlers{
                           .signal = [this](int signal) { signals_.hear_from_upstream(signal); },
                           .status = std::bind_front(&Agent::answer_upstream, this),
                           .tunnel = [this](const control::TunnelPacket& packet) { tunnels_.hear(0, packet); },
                           .window = std::bind_front(&Agent::set_window, this),
                           .lost = [this] { abandon(); }});
      set_window(spec_.control->window);
    }
    for (const std::string& notice : spec_.notices) journal_.announce(notice);
    health_port_.open();
    health_.start(workers_);
    on_failure_.start(workers_);
    fork_server_.start(open_files_, std::bind_front(&Agent::join_if_healthy, this));
  }

  // For when supervision itself cannot go on.
  void break_down(const std::string& reason) {
    if (result_ && result_->code != 0) std::exit(result_->code);
    if (result_) throw std::runtime_error(reason);  // the workers have succeeded, but their output may not be written
    workers_.abort();
    finish({.code = launcher_failure, .text = reason, .node_only = true});
  }

 private:
  std::function<void(const std::string&)> warner() {
    return [this](const std::string& text) { journal_.warn(text); };
  }

  void join_if_healthy() {
    health_.before_joining([this](const auto& error) {
      if (!error) return driver_.start();
      membership::Finish result{.code = error->exit_code, .text = error->text, .node_only = true};
      result.reason.host = spec_.hostname;
      finish(result);
    });
  }

  void handle(membership::Event event) { driver_.handle(std::move(event)); }

  void dispatch(const membership::AgentAction& action) {
    if (!result_) std::visit([this](const auto& each) { perform(each); }, action);
  }
  void perform(const membership::Joined& action) { journal_.emit(events::NodeJoined{action.host, action.workers}); }
  void perform(const membership::StopWorkers& action) {
    const bool had_no_store = store_.stop_waiting();
    if (const auto evidence = health_.cut_short(action.signal, true)) return handle(membership::WorkersGone{*evidence});
    if (preflight_)
      preflight_->finish({{idist::exit_codes::of_signal(action.signal), "it was stopped during --check"}});
    const bool started_only_now = fork_server_.stop_waiting() || had_no_store;
    workers_.stop(action.signal, action.delivered && !started_only_now);
  }
  void perform(const membership::SignalWorkers& action) {
    if (action.signal == membership::pause_signal) stop_preparing();
    workers_.signal_workers(action.signal);
  }
  void perform(const membership::HoldWorkers& action) {
    is_holding_ = action.is_held;
    workers_.suspend(is_holding_);
  }
  void perform(const membership::Note& action) {
    store_.hear(action);
    keeper_.hear(action);
    inspection_.hear(action);
  }
  void perform(const membership::Warn& action) { journal_.warn(action.reason); }
  void perform(const membership::Setback& action) { on_failure_.report(action); }
  void perform(const membership::Exit& action) { finish(action.result, action.was_told); }
  void perform(const membership::Launch& action) {
    if (!std::exchange(launched_, true)) {
      for (const std::string& notice : overruled_options(spec_, action.start)) journal_.announce(notice);
    }
    journal_.generation_started(action.start);
    on_failure_.generation_started(action.start);
    if (action.start.repeats_pause_signal) workers_.repeat_pause_signal();
    inspection_.end();
    keeper_.begin(assignment(spec_, action), action.route.own_address);
    store_.begin(action, assignment(spec_, action),
                 std::bind_front(&Agent::check_health, this, action.route.own_address));
  }

  void check_health(const std::string& own_address, const job::RankAssignment& assignment) {
    health_.before_workers(assignment, [=, this](const auto& error) {
      error ? launch_workers(assignment, error) : check_and_launch(own_address, assignment);
    });
  }

  void check_and_launch(const std::string& own_address, const job::RankAssignment& assignment) {
    if (!spec_.check || spec_.program.start_error) return launch_workers(assignment, std::nullopt);
    preflight_ = std::make_shared<workers::Preflight>(
        executor_, spec_, assignment, journal_,
        [this, assignment](const auto& start_error) { launch_workers(assignment, start_error); });
    preflight_->run(own_address);
  }

  void launch_workers(const job::RankAssignment& assignment, const std::optional<job::StartError>& start_error) {
    const auto launch = [this, assignment, start_error] {
      inspection_.begin(assignment);
      workers_.launch(assignment, start_error);
    };
    start_error ? launch() : fork_server_.prepare(launch);
  }

  // Workers that wait for the store, for --check or for --preload's imports are launched, and so can be cut short.
  void stop_preparing() {
    store_.stop_waiting();
    if (const auto evidence = health_.cut_short(membership::pause_signal, false)) {
      handle(membership::WorkerFailed{false});
      handle(membership::WorkersGone{*evidence});
    }
    if (preflight_) preflight_->finish(std::nullopt);
    fork_server_.stop_waiting();
  }

  // Nothing may follow the verdict, since our exit could cut it short.
  void answer_upstream(const control::StatusQuestion& question) {
    events::UpstreamSink& upstream = journal_.upstream();
    if (result_ || upstream.is_backed_up()) return;
    upstream.send(control::NodeReport::Kind::status_taken, {}, question.round);
    inspection_.summarize_job(question.stacks, [this, &upstream, round = question.round](const std::string& answer) {
      if (!result_ && !upstream.is_backed_up()) upstream.send_status(round, answer);
    });
  }

  void pass_on(tunnel::Visitor visitor) {
    if (result_) return;
    spec_.control ? tunnels_.open(spec_.control->node, std::move(visitor)) : reception_.admit(std::move(visitor));
  }

  void set_window(const std::string& rows_and_columns) {
    output::WindowSize size;
    if (!(std::istringstream(rows_and_columns) >> size.rows >> size.columns)) return;
    sinks_.out().stand_for_terminal(size);
    workers_.resize_terminals();
  }

  void on_signal(int signal, bool delivered) {
    if (signal == SIGCHLD) return workers_.reap();
    if (signal == SIGWINCH) return workers_.resize_terminals();
    // The agent stays awake for its heartbeats.
    if (signal == SIGTSTP || signal == SIGCONT) return workers_.suspend(signal == SIGTSTP || is_holding_);

    const bool stops = spec_.stop_signals.contains(signal);
    if (stops) sinks_.hear_stop_signal(signal);
    if (stops && stay_behind_ && stay_behind_->has_begun()) stay_behind_->end();
    if (stops) on_failure_.stop_waiting();
    if (result_) return;
    journal_.emit(events::SignalReceived{idist::signal_name(signal)});
    // Only a driver that has started can end the job. It does so before it says hello.
    if (stops || signal == membership::pause_signal) {
      health_.skip_joining_check();
      fork_server_.join_now();
    }
    if (stops) {
      handle(membership::Interrupt{.signal = signal, .delivered = delivered});
    } else {
      if (delivered && signal == membership::pause_signal) stop_preparing();
      if (delivered) workers_.note_signal(signal);
      handle(membership::Notify{signal, delivered});
    }
  }

  void finish(membership::Finish result, bool was_told = false) {
    if (result_) return;
    // With no peers to hear of it in time, a missing program is still the thing to fix.
    if (const auto& start_error = spec_.program.start_error;
        start_error && !launched_ && result.code == launcher_failure) {
      result = {
          .code = start_error->exit_code, .text = output::one_line(start_error->text), .node_only = result.node_only};
    }
    result_ = result;
    health_.cancel();
    keeper_.close(std::bind_front(&Agent::conclude, this, was_told));
  }

  void conclude(bool was_told, const std::string& state_error) {
    // Nor may a script take the job for one that can be resumed.
    if (!state_error.empty() && (result_->code == 0 || result_->code == membership::pause_code)) {
      result_ = {.code = launcher_failure,
                 .text = "root cause: " + output::one_line(state_error),
                 .node_only = result_->node_only};
      was_told = false;
    } else if (!state_error.empty()) {
      journal_.log(events::LogLevel::error, state_error);
    }
    const membership::Finish& result = *result_;
    store_.close();
    fork_server_.close();
    workers_.remove_scratch();
    pass_on_error_file();
    if (result.code == 0 && !workers_.is_idle())
      stay_behind_.emplace(spec_, sinks_, journal_, workers_.release_leftovers());
    const events::Finished verdict = journal_.finished(result);
    reception_.close(verdict.rank, verdict.text);
    driver_.close([this, was_told] {
      on_failure_.close(*result_, was_told,
                        [this] { journal_.close(result_->code, std::bind_front(&Agent::leave_when_released, this)); });
    });
  }

  // A minute after its last task has ended, srun drops the output that the remote launcher has not read, and returns 0.
  void leave_when_released(int code) {
    if (!control_ || !spec_.control->is_under_srun) return leave(code);
    control_->when_released([this, code] { leave(code); });
    journal_.upstream().end_streams();
  }

  void leave(int code) {
    if (!stay_behind_ || result_->code != 0) std::exit(code);
    inspection_.close();
    health_port_.close();
    // Such as a lock, or a pipe whose end the caller waits for.
    for (const int descriptor : inherited_) close(descriptor);
    stay_behind_->begin(code);
  }

  // A launcher that is itself some launcher's worker hands the root cause up, as torchrun does.
  void pass_on_error_file() {
    const auto path = cli::variable_setting(spec_.environment, idist::variables::error_file);
    const std::string record = diagnosis::error_file_of(*result_);
    if (!path || record.empty()) return;
    // The folder may be one of the remote launcher's machine, and then that writes the file.
    if (std::error_code ignored;
        !std::filesystem::exists(std::filesystem::absolute(path->value).parent_path(), ignored))
      return;
    sinks_.files().write(std::make_shared<output::Destination>(path->value, output::Destination::Mode::replace),
                         record);
  }

  void abandon() {
    if (stay_behind_ && stay_behind_->has_begun()) return;
    workers_.abort();
    workers_.remove_scratch();
    keeper_.close_at_once();
    std::exit(launcher_failure);
  }

  boost::asio::any_io_executor executor_;
  const job::JobSpec& spec_;
  rlimit open_files_ = process::raise_open_file_limit(descriptors_per_worker * spec_.workers);  // before any thread
  std::vector<int> inherited_ = process::inherited_descriptors();
  output::OutputSinks sinks_;
  events::Journal journal_;
  policy::HealthCheck health_{{executor_, spec_, sinks_, open_files_}, journal_};
  policy::FailureCommand on_failure_{{executor_, spec_, sinks_, open_files_}, journal_};
  preload::ForkServer fork_server_;
  input::WorkerInput input_;
  tunnel::Tunnels tunnels_;
  tunnel::Reception reception_;
  state::Keeper keeper_;
  workers::WorkerGroup workers_;
  inspect::Inspection inspection_;
  monitor::HealthPort health_port_{executor_, spec_, journal_, [this] { return inspection_.heartbeats(); }};
  JobStore store_;
  net::RendezvousDriver driver_;
  process::SignalWatch signals_;
  std::optional<ControlConnection> control_;
  std::shared_ptr<workers::Preflight> preflight_;
  std::optional<workers::StayBehind> stay_behind_;
  bool launched_ = false;
  bool is_holding_ = false;
  std::optional<membership::Finish> result_;
};

}  // namespace

void run_agent(const job::JobSpec& spec, process::AgentPipes pipes, int events) {
  std::optional<boost::asio::io_context> loop;
  std::optional<Agent> agent;
  try {
    loop.emplace(1);
    agent.emplace(loop->get_executor(), spec, std::move(pipes), events);
    try {
      agent->start();
      loop->run();
    } catch (const std::exception& error) {
      agent->break_down(process::explain(error));
      loop->run();
    }
  } catch (const std::exception& error) {
    output::complain(process::explain(error));
  }
  std::exit(launcher_failure);
}

}  // namespace idistrun::agent
