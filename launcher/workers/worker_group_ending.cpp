// The part of WorkerGroup that stops the workers, and then ends whatever they have left running.
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <set>
#include <utility>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/process/guardian.hpp"
#include "launcher/workers/stop_targets.hpp"
#include "launcher/workers/worker_group.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::workers {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Long enough for a `tee` or a resource tracker to see its pipe close and tidy up.
constexpr auto linger_time = 250ms;
constexpr auto leftover_grace = 1s;
constexpr auto stragglers_reported_after = 3s;

}  // namespace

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
  send_stop_signal(signal, delivered && !was_starting);
  signal_groups(SIGCONT);  // or a stopped process would never see the first
  if (!grace_end_) grace_end_ = Clock::now() + context_.spec.grace;
  if (phase_ == Phase::running) alarm_.set(std::min(*grace_end_, Clock::now() + stragglers_reported_after));
  if (phase_ != Phase::sparing) return;
  phase_ = Phase::lingering;
  alarm_.set(std::min(*grace_end_, Clock::now() + linger_time));
}

void WorkerGroup::send_stop_signal(int signal, bool delivered) {
  std::map<pid_t, std::vector<GroupMember>> members;
  for (const process::Vitals& each : descendants()) {
    if (groups_.contains(each.group)) members[each.group].push_back({each});
  }
  for (const pid_t group : live_groups()) {
    for (GroupMember& member : members[group]) {
      member.program = process::program_name(member.vitals.pid);
      member.name = process::process_name(member.vitals.pid);
      for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
        member.pipes.at(stream) = process::pipe_behind(member.vitals.pid, stream);
    }
    StopTargets targets = choose_stop_targets(members[group], signal);
    if (alive_.contains(group)) alive_.at(group).stop_handlers = targets.savers;
    if (delivered) continue;
    // That way, none that has been forked just now is missed.
    if (targets.spared.empty()) targets.signalled = {-group};
    for (const pid_t target : targets.signalled) kill(target, signal);
    if (!targets.spared.empty()) spared_for_.merge(targets.savers);
    spared_.merge(targets.spared);
  }
}

void WorkerGroup::end_stranded(int local_rank) {
  const auto worker = alive_.find(started_.at(local_rank).pid);
  if (worker == alive_.end()) return;
  worker->second.is_stranded = true;
  kill(-worker->first, SIGKILL);
}

std::vector<process::Vitals> WorkerGroup::descendants() const {
  return process::descendants([this, is_preloaded = context_.fork_server.own()](const process::Vitals& child) {
    return (is_preloaded && is_preloaded(child)) ||
           std::ranges::any_of(bystanders_, [&](const Bystanders& each) { return each.owns(child); });
  });
}

// The kernel's answer is cheaper, and does not depend on /proc.
bool WorkerGroup::has_leftovers() const {
  return context_.fork_server.is_running() || !bystanders_.empty() ? !descendants().empty() : process::has_children();
}

// The savers are the topmost processes of the worker's session that handle the signal. The shells above them get it
// too, so that the savers become our children, and no script goes on to its next step as if training were done.
bool WorkerGroup::hand_over_to_savers(Worker& worker, const process::Exit& exit) const {
  if (stop_signal_ != 0 && exit.signal == stop_signal_ && phase_ == Phase::running) {
    worker.savers = worker.stop_handlers;
    std::erase_if(worker.savers, [](pid_t saver) { return kill(saver, 0) != 0; });
    worker.outcome = exit;
    return !worker.savers.empty();
  }
  if (exit.signal != SIGUSR1 || is_stopping_) return false;
  std::map<pid_t, pid_t> parent_of;
  std::set<pid_t> shells;
  for (const process::Vitals& process : descendants()) {
    if (process.session != exit.pid || (process.parent != getpid() && !parent_of.contains(process.parent))) continue;
    if (!process.handles(SIGUSR1)) {
      parent_of[process.pid] = process.parent;
      continue;
    }
    worker.savers.insert(process.pid);
    for (pid_t above = process.parent; above != getpid(); above = parent_of.at(above)) shells.insert(above);
  }
  if (worker.savers.empty()) return false;

  const bool scheduler_sent_it = worker.seen.was_asked_to_pause && !sent_pause_signal_;
  for (const pid_t shell : shells) kill(shell, SIGUSR1);
  if (!scheduler_sent_it) {
    for (const pid_t saver : worker.savers) kill(saver, SIGUSR1);
  }
  worker.seen.notice = SIGUSR1;
  worker.seen.was_asked_to_pause = true;
  worker.outcome = exit;
  return true;
}

// A saver's 0 does not count, since the rest of its wrapper has not run.
void WorkerGroup::follow_savers(const process::Exit& exit) {
  std::vector<process::Exit> outcomes;
  for (auto& [pid, worker] : alive_) {
    if (worker.savers.empty()) continue;
    if (worker.savers.contains(exit.pid) && (exit.code != 0 || exit.signal != 0)) {
      worker.outcome = exit;
      worker.outcome.pid = pid;
    }
    // Also those that a shell has reaped.
    std::erase_if(worker.savers, [](pid_t saver) { return kill(saver, 0) != 0; });
    if (worker.savers.empty()) outcomes.push_back(worker.outcome);
  }
  for (const process::Exit& outcome : outcomes) conclude(outcome.pid, outcome);
}

void WorkerGroup::advance() {
  if (phase_ == Phase::idle) return;
  if (alive_.empty() && mpi_) mpi_->wind_down();
  if (alive_.empty() && !has_leftovers()) return finish();
  if (phase_ == Phase::running && alive_.empty()) {
    phase_ = Phase::lingering;
    alarm_.set(std::min(Clock::now() + linger_time, grace_end_.value_or(Time::max())));
  }
  // One that forked while the last round was under way has escaped it.
  if (phase_ == Phase::killing) {
    for (const process::Vitals& process : descendants()) kill(process.pid, SIGKILL);
  }
}

// A wrapper script's trap may exit while the program under it saves, which still needs what was spared.
bool WorkerGroup::is_saving() const {
  const auto saves = [this](const process::Vitals& process) { return spared_for_.contains(process.pid); };
  return grace_end_ && Clock::now() < *grace_end_ && std::ranges::any_of(descendants(), saves);
}

void WorkerGroup::on_alarm() {
  if (phase_ == Phase::running && grace_end_) {
    Clock::now() >= *grace_end_ ? kill_all(true) : report_stragglers();
  } else if (phase_ == Phase::lingering && is_saving()) {
    alarm_.set(Clock::now() + linger_time);
  } else if (phase_ == Phase::lingering) {
    const bool spares = evidence_.suspects.empty() && !is_stopping_ && context_.spec.keep_descendants;
    spares ? spare_leftovers() : terminate_leftovers();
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
  context_.journal.warn(fmt::format("waiting up to {} s more for {} to exit after {}; a second Ctrl-C ends the wait",
                                    std::chrono::ceil<std::chrono::seconds>(*grace_end_ - Clock::now()).count(),
                                    diagnosis::rank_list(ranks), idist::signal_name(stop_signal_)));
  alarm_.set(grace_end_);
}

void WorkerGroup::spare_leftovers() {
  phase_ = Phase::sparing;
  context_.journal.detail("what the workers started is still running, and spared unless the job fails");
  close_services();
  handlers_.gone(evidence_, true);
}

const std::vector<std::shared_ptr<output::Relay>>& WorkerGroup::release_leftovers() {
  switches_.clear();
  return relays_;
}

void WorkerGroup::terminate_leftovers() {
  phase_ = Phase::terminating;
  Time end = Clock::now() + std::min<cli::Duration>(leftover_grace, context_.spec.grace);
  for (const process::Vitals& process : descendants()) {
    const bool signalled = stop_signal_ != 0 && groups_.contains(process.group) && !spared_.contains(process.pid);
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
    if (after_grace) worker.seen.grace_missed = context_.spec.grace;
    kill(-pid, SIGKILL);
  }
  alarm_.set(Clock::now() + process::kill_timeout);
  advance();
}

void WorkerGroup::give_up() {
  context_.journal.warn(
      "going on although SIGKILL has not ended these, which are stuck in the kernel or belong to another user: " +
      process::name_processes(descendants()));
  while (!alive_.empty()) conclude(alive_.begin()->first, {.pid = alive_.begin()->first, .signal = SIGKILL});
  finish();
}

void WorkerGroup::close_services() {
  context_.input.stop();
  if (mpi_) std::exchange(mpi_, nullptr)->close();
}

void WorkerGroup::remove_scratch() {
  if (mpi_) std::exchange(mpi_, nullptr)->close();
  logs_.close();
}

void WorkerGroup::finish() {
  phase_ = Phase::idle;
  alarm_.set(std::nullopt);
  for (const auto& relay : relays_) relay->finish();
  relays_.clear();
  groups_.clear();
  switches_.clear();
  close_services();
  handlers_.gone(evidence_, false);
}

}  // namespace idistrun::workers
