#include "launcher/workers/worker_group.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <boost/asio/post.hpp>
#include <csignal>
#include <utility>

#include "launcher/output/message.hpp"
#include "launcher/process/guardian.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::workers {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto recent = 30s;
constexpr auto handler_period = 500ms;

}  // namespace

WorkerGroup::WorkerGroup(WorkerContext context, Handlers handlers)
    : context_(std::move(context)),
      handlers_(std::move(handlers)),
      logs_(context_.executor, context_.spec, context_.journal),
      alarm_(context_.executor, [this] { on_alarm(); }),
      handler_alarm_(context_.executor, [this] { deliver_pause_signal(); }) {}

void WorkerGroup::launch(const job::RankAssignment& assignment, const std::optional<job::StartError>& start_error) {
  phase_ = Phase::running;
  evidence_ = {.host = context_.spec.hostname};
  stop_signal_ = 0;
  is_stopping_ = false;
  grace_end_.reset();
  passed_on_.clear();
  spared_.clear();
  spared_for_.clear();
  sent_pause_signal_ = is_suspended_ = false;
  oom_.emplace();

  assignment_ = assignment;
  started_.clear();
  if (start_error) return end_startup(start_error);
  const auto startup = startup_ = std::make_shared<Startup>(
      context_, spawner_, assignment,
      Startup::Handlers{std::bind_front(&WorkerGroup::adopt, this), std::bind_front(&WorkerGroup::end_startup, this)});
  startup->begin(logs_);
}

void WorkerGroup::adopt(const StartedWorker& worker) {
  switches_.emplace_back(worker.pid);
  context_.journal.worker_started(worker.rank, worker.pid);
  started_.push_back(worker);
  alive_[worker.pid] = {worker, {.rank = worker.rank, .pid = worker.pid, .log = worker.log}};
  groups_.insert(worker.pid);
  relays_.insert(relays_.end(), {worker.out, worker.err});
  for (const int signal : passed_on_) kill(worker.pid, signal);
  if (is_suspended_) kill(-worker.pid, SIGSTOP);
}

void WorkerGroup::end_startup(const std::optional<job::StartError>& start_error) {
  mpi_ = startup_ ? std::exchange(startup_, nullptr)->mpi() : nullptr;
  if (mpi_) {
    const auto abort = [this](int rank) {
      for (const auto& [pid, worker] : alive_) {
        if (worker.started.rank == rank) kill(-pid, SIGKILL);
      }
    };
    const auto log = [this](int rank, const std::string& text) {
      const auto worker = std::ranges::find(started_, rank, &StartedWorker::rank);
      if (worker != started_.end()) worker->err->insert(text);
    };
    mpi_->start({.began = handlers_.began_mpi,
                 .aborted = abort,
                 .logged = log,
                 .failed = std::bind_front(&WorkerGroup::fail_in_mpi, this)});
  }
  if (start_error) {
    report(diagnosis::examine(
        {.rank = assignment_.first_rank + std::min(static_cast<int>(started_.size()), context_.spec.workers - 1),
         .exit_code = start_error->exit_code,
         .start_error = output::one_line(start_error->text)}));
  }
  if (owes_pause_signal_) handler_alarm_.set(Clock::now() + handler_period);
  boost::asio::post(context_.executor, [this] { reap(); });
}

void WorkerGroup::catch_up() {
  if (startup_) startup_->catch_up();
}

// Each worker leads a session, which a descendant may have left.
std::optional<int> WorkerGroup::local_rank_of(pid_t pid) const {
  for (auto each = process::read_vitals(pid); each; each = process::read_vitals(each->parent)) {
    const auto worker = std::ranges::find(started_, each->session, &StartedWorker::pid);
    if (worker != started_.end()) return static_cast<int>(worker - started_.begin());
  }
  return std::nullopt;
}

// The workers that have not started yet count as ended by the signal.
bool WorkerGroup::cut_startup(int signal) {
  if (!startup_) return false;
  std::shared_ptr(startup_)->cut_short();
  for (int local_rank = static_cast<int>(started_.size()); local_rank < context_.spec.workers; ++local_rank) {
    evidence_.add(diagnosis::examine(
        {.rank = assignment_.first_rank + local_rank, .signal = signal, .stop_signal = is_stopping_ ? signal : 0}));
  }
  if (!is_stopping_ && std::ssize(started_) < context_.spec.workers) handlers_.failed(false);
  return true;
}

void WorkerGroup::reap() {
  if (startup_) return;
  while (const auto exit = process::reap_one()) {
    const auto worker = alive_.find(exit->pid);
    if (worker == alive_.end()) {
      follow_savers(*exit);
    } else if (!hand_over_to_savers(worker->second, *exit)) {
      conclude(exit->pid, *exit);
    }
    context_.fork_server.note(*exit);
    for (const Bystanders& each : bystanders_) each.reaped(*exit);
  }
  advance();
}

void WorkerGroup::fail(diagnosis::Finding finding) {
  if (phase_ == Phase::running && !is_stopping_ && evidence_.failed.empty()) report(std::move(finding));
}

// Not at once, since a failure can end the generation, and the caller with it.
void WorkerGroup::fail_in_mpi(int rank, const std::string& what) {
  const auto worker = std::ranges::find(started_, rank, &StartedWorker::rank);
  const diagnosis::Finding finding{.cause = diagnosis::Cause::own_error,
                                   .rank = rank,
                                   .pid = worker == started_.end() ? 0 : worker->pid,
                                   .exit_code = 1,
                                   .unprompted = true,
                                   .what = output::one_line(what)};
  boost::asio::post(context_.executor, [this, finding, generation = assignment_.generation] {
    if (generation == assignment_.generation) fail(finding);
  });
}

void WorkerGroup::fail_unexited() {
  if (phase_ == Phase::running && !is_stopping_) handlers_.failed(true);
}

void WorkerGroup::note_signal(int signal) {
  if (signal == SIGUSR1) cut_startup(signal);
  catch_up();
  for (auto& [_, worker] : alive_) {
    worker.seen.notice = signal;
    worker.seen.was_asked_to_pause |= signal == SIGUSR1;
  }
}

void WorkerGroup::signal_workers(int signal) {
  note_signal(signal);
  passed_on_.insert(signal);
  sent_pause_signal_ |= signal == SIGUSR1;
  for (const auto& [pid, worker] : alive_) {
    for (const pid_t saver : worker.savers) kill(saver, signal);
    // One that is saving after a stop signal must not die of this one.
    if (stop_signal_ == 0 || process::handles_signal(pid, signal)) kill(pid, signal);
  }
}

// A process that blocks all signals for a moment looks like one with a handler, so it is looked at twice.
void WorkerGroup::deliver_pause_signal() {
  for (auto& [pid, worker] : alive_) {
    if (worker.seen.was_asked_to_pause || is_stopping_) continue;
    handler_alarm_.set(Clock::now() + handler_period);
    worker.seen_ready = process::handles_signal(pid, SIGUSR1) ? worker.seen_ready + 1 : 0;
    if (worker.seen_ready < 2) continue;
    context_.journal.detail(fmt::format("rank {} gets the SIGUSR1 that earlier workers had", worker.started.rank));
    worker.seen.notice = SIGUSR1;
    worker.seen.was_asked_to_pause = true;
    kill(pid, SIGUSR1);
  }
}

// Workers lead sessions of their own, where the kernel discards SIGTSTP.
void WorkerGroup::suspend(bool is_suspended) {
  is_suspended_ = is_suspended;
  catch_up();
  signal_groups(is_suspended ? SIGSTOP : SIGCONT);
}

void WorkerGroup::abort() {
  is_stopping_ = true;
  cut_startup(SIGKILL);
  process::kill_descendants(process::kill_timeout);
}

std::set<pid_t> WorkerGroup::live_groups() const {
  std::set<pid_t> targets;
  for (const auto& [pid, _] : alive_) targets.insert(pid);
  // The number of a reaped worker's group is safe to use only while a member is known to hold it.
  if (targets.size() < groups_.size()) {
    for (const process::Vitals& process : descendants()) {
      if (groups_.contains(process.group)) targets.insert(process.group);
    }
  }
  return targets;
}

void WorkerGroup::signal_groups(int signal) const {
  for (const pid_t group : live_groups()) kill(-group, signal);
}

void WorkerGroup::signal_others(int rank, int signal) const {
  for (const auto& [pid, worker] : alive_) {
    if (worker.started.rank != rank) kill(-pid, signal);
  }
}

void WorkerGroup::resize_terminals() {
  catch_up();
  for (const auto& relay : relays_) relay->match_window_size();
  signal_groups(SIGWINCH);
}

diagnosis::LeftBehind WorkerGroup::collect(const StartedWorker& worker) const {
  worker.out->drain();
  worker.err->drain();
  return {process::peek_file(worker.error_file, diagnosis::error_file_limit), worker.err->tail(), worker.out->tail(),
          worker.err->last_output() > Clock::now() - recent,
          observers_.testimony(worker.rank - assignment_.first_rank)};
}

void WorkerGroup::conclude(pid_t pid, const process::Exit& exit) {
  Worker worker = std::move(alive_.extract(pid).mapped());
  const StartedWorker& started = worker.started;
  diagnosis::Observation& seen = worker.seen;
  const auto mpi = mpi_ ? mpi_->fate_of(started.rank) : services::PmiServer::Fate();
  seen.left_mpi = mpi.under_way;
  seen.aborted_mpi = mpi.abort_code.has_value();
  seen.exit_code = mpi.abort_code.value_or(exit.code);
  seen.signal = seen.aborted_mpi ? 0 : worker.is_stranded && exit.signal == SIGKILL ? seen.stop_signal : exit.signal;
  seen.dumped_core = exit.dumped_core;
  // A shell reports the SIGKILL of its child as an exit code.
  const bool shows_kill = seen.signal == SIGKILL || exit.code == idist::exit_codes::of_signal(SIGKILL);
  seen.out_of_memory = shows_kill && !seen.killed && oom_->accounts_for(pid);
  seen.notified = passed_on_.contains(exit.signal);
  seen.stdout_hidden = !started.out->is_shown();
  seen.at_exit = collect(started);
  diagnosis::Finding finding = diagnosis::examine(seen);
  context_.journal.worker_ended(finding, exit);
  handlers_.exited(started.rank);
  if (auto absence = diagnosis::absence_of(seen)) evidence_.add(std::move(*absence));
  if (!is_stopping_) observers_.ended(finding);
  report(std::move(finding));
}

void WorkerGroup::report(diagnosis::Finding finding) {
  const diagnosis::Cause cause = finding.cause;
  evidence_.add(std::move(finding));
  if (diagnosis::is_failure(cause) && stop_signal_ == 0) handlers_.failed(diagnosis::is_certain(cause));
}

}  // namespace idistrun::workers
