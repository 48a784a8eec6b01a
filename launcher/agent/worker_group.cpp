#include "launcher/agent/worker_group.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/post.hpp>
#include <csignal>
#include <utility>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/output/message.hpp"
#include "launcher/process/guardian.hpp"
#include "runtime/contract/exit_codes.hpp"
#include "runtime/contract/signal_names.hpp"

namespace idistrun::agent {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Long enough for a `tee` or a resource tracker to see its pipe close and tidy up.
constexpr auto linger_time = 250ms;
constexpr auto leftover_grace = 1s;
constexpr auto stragglers_reported_after = 3s;
constexpr auto recent = 30s;
constexpr auto handler_period = 500ms;

}  // namespace

WorkerGroup::WorkerGroup(Site site, Handlers handlers)
    : site_(std::move(site)),
      handlers_(std::move(handlers)),
      logs_(site_.executor, site_.spec, site_.journal),
      alarm_(site_.executor, [this] { on_alarm(); }),
      handler_alarm_(site_.executor, [this] { pay_pause_signal(); }) {}

void WorkerGroup::launch(const job::Seat& seat, const std::optional<job::Obstacle>& obstacle) {
  phase_ = Phase::running;
  evidence_ = {.host = site_.spec.hostname};
  stop_signal_ = 0;
  is_stopping_ = false;
  grace_end_.reset();
  passed_on_.clear();
  sent_pause_signal_ = is_suspended_ = false;
  oom_.emplace();

  first_rank_ = seat.first_rank;
  started_.clear();
  if (obstacle) return end_startup({.obstacle = obstacle});
  const auto startup = startup_ = std::make_shared<Startup>(
      site_, spawner_, seat,
      Startup::Handlers{std::bind_front(&WorkerGroup::adopt, this), std::bind_front(&WorkerGroup::end_startup, this)});
  startup->begin(logs_);
}

void WorkerGroup::adopt(const StartedWorker& worker) {
  tripwires_.emplace_back(worker.pid);
  site_.journal.worker_started(worker.rank, worker.pid);
  started_.push_back(worker);
  alive_[worker.pid] = {worker, {.rank = worker.rank, .pid = worker.pid, .log = worker.log}};
  groups_.insert(worker.pid);
  relays_.insert(relays_.end(), {worker.out, worker.err});
  for (const int signal : passed_on_) kill(worker.pid, signal);
  if (is_suspended_) kill(-worker.pid, SIGSTOP);
}

void WorkerGroup::end_startup(Startup::Result result) {
  startup_.reset();
  pmi_ = std::move(result.pmi);
  if (pmi_) {
    const auto abort = [this](int rank) {
      for (const auto& [pid, worker] : alive_) {
        if (worker.started.rank == rank) kill(-pid, SIGKILL);
      }
    };
    pmi_->start({.began = handlers_.began_mpi, .aborted = abort});
  }
  if (result.obstacle) {
    report(
        diagnosis::examine({.rank = first_rank_ + std::min(static_cast<int>(started_.size()), site_.spec.workers - 1),
                            .exit_code = result.obstacle->exit_code,
                            .start_error = output::one_line(result.obstacle->text)}));
  }
  if (owes_pause_signal_) handler_alarm_.set(Clock::now() + handler_period);
  boost::asio::post(site_.executor, [this] { reap(); });
}

void WorkerGroup::catch_up() {
  if (startup_) startup_->catch_up();
}

// The workers that it spares from starting count as ended by the signal.
bool WorkerGroup::cut_startup(int signal) {
  if (!startup_) return false;
  std::shared_ptr(startup_)->cut_short();
  for (int local_rank = static_cast<int>(started_.size()); local_rank < site_.spec.workers; ++local_rank) {
    evidence_.add(diagnosis::examine({.rank = first_rank_ + local_rank,
                                      .signal = signal,
                                      .stop_signal = is_stopping_ ? signal : 0,
                                      .was_asked_to_pause = !is_stopping_}));
  }
  if (!is_stopping_ && std::ssize(started_) < site_.spec.workers) handlers_.failed(false);
  return true;
}

void WorkerGroup::stop(int signal, bool delivered) {
  is_stopping_ = true;
  const bool was_starting = cut_startup(signal);
  // A worker that has ended already did not end because of us.
  if (!delivered) reap();
  if (phase_ == Phase::idle || phase_ == Phase::killing) return;
  for (auto& [_, worker] : alive_) {
    if (worker.seen.stop_signal == 0) worker.seen.at_stop = collect(worker.started);
    worker.seen.stop_signal = signal;
  }
  if (signal == SIGKILL) return kill_all(false);
  stop_signal_ = signal;
  if (!delivered || was_starting) signal_groups(signal);
  signal_groups(SIGCONT);  // or a stopped process would never see the first
  if (!grace_end_) grace_end_ = Clock::now() + site_.spec.grace;
  if (phase_ == Phase::running) alarm_.set(std::min(*grace_end_, Clock::now() + stragglers_reported_after));
  if (phase_ != Phase::sparing) return;
  phase_ = Phase::lingering;
  alarm_.set(std::min(*grace_end_, Clock::now() + linger_time));
}

void WorkerGroup::reap() {
  if (startup_) return;
  while (const auto exit = process::reap_one()) {
    if (alive_.contains(exit->pid)) conclude(exit->pid, *exit);
    site_.fork_server.note(*exit);
  }
  advance();
}

void WorkerGroup::fail(diagnosis::Finding finding) {
  if (phase_ == Phase::running && !is_stopping_ && evidence_.failed.empty()) report(std::move(finding));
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
  for (const auto& [pid, _] : alive_) {
    // One that is saving after a stop signal must not die of this one.
    if (stop_signal_ == 0 || process::handles_signal(pid, signal)) kill(pid, signal);
  }
}

// A process that blocks all signals for a moment looks like one with a handler, so it is looked at twice.
void WorkerGroup::pay_pause_signal() {
  for (auto& [pid, worker] : alive_) {
    if (worker.seen.was_asked_to_pause || is_stopping_) continue;
    handler_alarm_.set(Clock::now() + handler_period);
    worker.seen_ready = process::handles_signal(pid, SIGUSR1) ? worker.seen_ready + 1 : 0;
    if (worker.seen_ready < 2) continue;
    site_.journal.detail(fmt::format("rank {} gets the SIGUSR1 that earlier workers had", worker.started.rank));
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
  process::kill_descendants(process::kill_patience);
}

void WorkerGroup::signal_groups(int signal) const {
  std::set<pid_t> targets;
  for (const auto& [pid, _] : alive_) targets.insert(pid);
  // The number of a reaped worker's group is safe to use only while a member is known to hold it.
  if (targets.size() < groups_.size()) {
    for (const process::Descendant& process : descendants()) {
      if (groups_.contains(process.group)) targets.insert(process.group);
    }
  }
  for (const pid_t group : targets) kill(-group, signal);
}

void WorkerGroup::resize_terminals() {
  catch_up();
  for (const auto& relay : relays_) relay->match_window_size();
  signal_groups(SIGWINCH);
}

diagnosis::LeftBehind WorkerGroup::collect(const StartedWorker& worker) {
  worker.out->drain();
  worker.err->drain();
  return {process::peek_file(worker.error_file, diagnosis::error_file_limit), worker.err->tail(), worker.out->tail(),
          worker.err->last_output() > Clock::now() - recent};
}

void WorkerGroup::conclude(pid_t pid, const process::Exit& exit) {
  auto [started, seen, _] = std::move(alive_.extract(pid).mapped());
  const auto mpi = pmi_ ? pmi_->fate_of(started.rank) : store::PmiServer::Fate();
  seen.left_mpi = mpi.under_way;
  seen.aborted_mpi = mpi.abort_code.has_value();
  seen.exit_code = mpi.abort_code.value_or(exit.code);
  seen.signal = seen.aborted_mpi ? 0 : exit.signal;
  seen.dumped_core = exit.dumped_core;
  // A shell reports the SIGKILL of its child as an exit code.
  const bool shows_kill = seen.signal == SIGKILL || exit.code == idist::exit_codes::of_signal(SIGKILL);
  seen.out_of_memory = shows_kill && !seen.killed && oom_->accounts_for(pid);
  seen.notified = passed_on_.contains(exit.signal);
  seen.stdout_hidden = !started.out->is_shown();
  seen.at_exit = collect(started);
  diagnosis::Finding finding = diagnosis::examine(seen);
  site_.journal.worker_ended(finding, exit);
  report(std::move(finding));
}

void WorkerGroup::report(diagnosis::Finding finding) {
  const diagnosis::Cause cause = finding.cause;
  evidence_.add(std::move(finding));
  if (diagnosis::is_failure(cause) && stop_signal_ == 0) handlers_.failed(diagnosis::is_certain(cause));
}

std::vector<process::Descendant> WorkerGroup::descendants() const {
  return process::descendants(site_.fork_server.own());
}

// The kernel's answer is cheaper, and does not depend on /proc.
bool WorkerGroup::has_leftovers() const {
  return site_.fork_server.is_running() ? !descendants().empty() : process::has_children();
}

void WorkerGroup::advance() {
  if (phase_ == Phase::idle) return;
  if (alive_.empty() && !has_leftovers()) return finish();
  if (phase_ == Phase::running && alive_.empty()) {
    phase_ = Phase::lingering;
    alarm_.set(std::min(Clock::now() + linger_time, grace_end_.value_or(Time::max())));
  }
  // One that forked while the last round was under way has escaped it.
  if (phase_ == Phase::killing) {
    for (const process::Descendant& process : descendants()) kill(process.pid, SIGKILL);
  }
}

void WorkerGroup::on_alarm() {
  if (phase_ == Phase::running && grace_end_) {
    Clock::now() >= *grace_end_ ? kill_all(true) : report_stragglers();
  } else if (phase_ == Phase::lingering) {
    const bool succeeded = evidence_.suspects.empty() && !is_stopping_;
    succeeded&& site_.spec.keep_descendants ? spare_leftovers() : terminate_leftovers();
  } else if (phase_ == Phase::terminating) {
    kill_all(true);
  } else if (phase_ == Phase::killing) {
    give_up();
  }
}

void WorkerGroup::report_stragglers() {
  std::vector<int> ranks;
  ranks.reserve(alive_.size());
  for (const auto& [_, worker] : alive_) ranks.push_back(worker.started.rank);
  site_.journal.warn(fmt::format("waiting up to {} s more for {} to exit after {}; a second Ctrl-C ends the wait",
                                 std::chrono::ceil<std::chrono::seconds>(*grace_end_ - Clock::now()).count(),
                                 diagnosis::rank_list(ranks), idist::signal_name(stop_signal_)));
  alarm_.set(grace_end_);
}

void WorkerGroup::spare_leftovers() {
  phase_ = Phase::sparing;
  site_.journal.detail("what the workers started is still running, and spared unless the job fails");
  close_services();
  handlers_.gone(diagnosis::encode(evidence_), true);
}

const std::vector<std::shared_ptr<Relay>>& WorkerGroup::release_leftovers() {
  tripwires_.clear();
  return relays_;
}

void WorkerGroup::terminate_leftovers() {
  phase_ = Phase::terminating;
  Time end = Clock::now() + std::min<job::Duration>(leftover_grace, site_.spec.grace);
  std::set<pid_t> savers;  // and their descendants, which come after them
  const bool died_of_request =
      std::ranges::count(evidence_.suspects, diagnosis::Cause::ended_by_request, &diagnosis::Finding::cause) > 0;
  for (const process::Descendant& process : descendants()) {
    // A wrapper script has died of SIGUSR1, and the program that it started knows how to save.
    if (died_of_request && groups_.contains(process.session) && process.handles(SIGUSR1)) {
      if (sent_pause_signal_ && process.parent == getpid()) kill(process.pid, SIGUSR1);
      end = std::max(end, Clock::now() + site_.spec.grace);
      savers.insert(process.pid);
    }
    if (savers.contains(process.parent)) savers.insert(process.pid);
    if (savers.contains(process.pid)) continue;
    const bool signalled = stop_signal_ != 0 && groups_.contains(process.group);
    if (!signalled) kill(process.pid, SIGTERM);
    // A wrapper script dies of the signal at once, while the program that it started is still saving.
    if (grace_end_ && groups_.contains(process.session) && process.handles(signalled ? stop_signal_ : SIGTERM)) {
      end = std::max(end, *grace_end_);
    }
  }
  alarm_.set(end);
}

void WorkerGroup::kill_all(bool after_grace) {
  phase_ = Phase::killing;
  for (auto& [pid, worker] : alive_) {
    worker.seen.killed = true;
    if (after_grace) worker.seen.grace_missed = site_.spec.grace;
    kill(-pid, SIGKILL);
  }
  alarm_.set(Clock::now() + process::kill_patience);
  advance();
}

void WorkerGroup::give_up() {
  site_.journal.warn(
      "going on although SIGKILL has not ended these, which are stuck in the kernel or belong to another user: " +
      process::name_processes(descendants()));
  while (!alive_.empty()) conclude(alive_.begin()->first, {.pid = alive_.begin()->first, .signal = SIGKILL});
  finish();
}

void WorkerGroup::close_services() {
  site_.input.stop();
  if (pmi_) std::exchange(pmi_, nullptr)->close();
}

void WorkerGroup::finish() {
  phase_ = Phase::idle;
  alarm_.set(std::nullopt);
  for (const auto& relay : relays_) {
    relay->drain();
    relay->close();
  }
  relays_.clear();
  groups_.clear();
  tripwires_.clear();
  close_services();
  handlers_.gone(diagnosis::encode(evidence_), false);
}

}  // namespace idistrun::agent
