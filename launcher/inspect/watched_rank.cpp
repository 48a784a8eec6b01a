#include "launcher/inspect/watched_rank.hpp"

#include <algorithm>
#include <cmath>

#include "launcher/diagnosis/waits.hpp"

namespace idistrun::inspect {
namespace {

using diagnosis::Condition;

constexpr std::size_t probes_per_rank = 8;
// The kernel counts processor time in ticks, and a thread that only polls has bursts too.
constexpr double tolerated_work_seconds = 0.15;
constexpr double answering_seconds = 0.5;
constexpr int runnable_when_busy = 3;
// A wrapper script that goes on for longer has put its Python's end behind it.
constexpr std::chrono::seconds wrapper_exit_time{2};

int stage_of(const Probe& probe) {
  const diagnosis::SelfReport said = probe.answer().said;
  return said.joined || said.wait ? 2 : probe.has_pulse() ? 1 : 0;
}

}  // namespace

std::shared_ptr<Probe> WatchedRank::main_probe() const {
  if (probes_.size() <= 1) return probes_.empty() ? nullptr : probes_.front();
  return *std::ranges::max_element(probes_, {}, [](const auto& probe) { return stage_of(*probe); });
}

bool WatchedRank::has_room() const { return probes_.size() < probes_per_rank; }

void WatchedRank::add(std::shared_ptr<Probe> probe) {
  std::erase_if(probes_, [&](const auto& each) { return each->pid() == probe->pid() && !each->ends_at_exec(); });
  probes_.push_back(std::move(probe));
  ended_.reset();
  end_rest();
}

void WatchedRank::refresh(const workers::StartedWorker& worker) {
  is_blocked_on_output_ = worker.out->is_full() || worker.err->is_full();
  if (is_blocked_on_output_) blocked_on_output_ = Time::clock::now();
  std::erase_if(probes_, [&](const std::shared_ptr<Probe>& probe) {
    probe->catch_up();
    progressed_ = std::max(progressed_, probe->progressed());
    if (const auto vitals = probe->vitals()) {
      if (vitals->is_stopped()) probe->restart_wait();
      return false;
    }
    probe->catch_up();  // It may have ended just now.
    worker.err->drain();
    const int stage = stage_of(*probe);
    if (!ended_ || stage >= ended_->stage) ended_ = {testimony_of(*probe), stage, Time::clock::now()};
    return true;
  });
  heartbeats_.refresh();
  if (is_blocked_on_output_ || is_debugged()) heartbeats_.excuse_all();
  progressed_ = std::max(progressed_, heartbeats_.last_beat());
  busy_ = std::max({busy_, progressed_, worker.out->last_output(), worker.err->last_output()});
}

std::shared_ptr<void> WatchedRank::begin_debugging() {
  if (auto held = debugging_.lock()) return held;
  debugged_ = std::make_shared<Time>();
  std::shared_ptr<void> held(debugged_.get(), [end = debugged_](void* /*same*/) { *end = Time::clock::now(); });
  debugging_ = held;
  return held;
}

double WatchedRank::blocked_in_call(double freshness) const {
  const auto probe = main_probe();
  const auto since = probe ? probe->waiting_since() : std::nullopt;
  if (!since || probe->heard() == *since || seconds_since(probe->heard()) > freshness) return 0;
  return probe->answer().said.wait.queued ? 0 : std::chrono::duration<double>(probe->heard() - *since).count();
}

void WatchedRank::note_pulse() {
  const auto probe = main_probe();
  if (!probe || !probe->has_pulse()) return;
  const bool is_in_call = probe->waiting_since().has_value();
  const diagnosis::Wait wait = is_in_call ? probe->answer().said.wait : diagnosis::Wait();
  in_call_[pulses_ % pulses_kept] = is_in_call;
  // Before torch 2.16, the wait for an irecv has no name of its own.
  in_message_[pulses_ % pulses_kept] = wait.operation == "send" || wait.operation == "recv" || wait.anyone;
  ++pulses_;
}

double WatchedRank::resting() const {
  return std::ranges::any_of(probes_, &Probe::has_pulse) ? seconds_since(busy_) : 0;
}

void WatchedRank::note_work(const Usage& usage, double share) {
  // On a crowded machine a busy rank may get next to no time. One that only polls is rarely found runnable so often.
  runnable_in_a_row_ = usage.has_runnable_process ? std::min(runnable_in_a_row_ + 1, runnable_when_busy) : 0;
  if (usage.has_stopped_process || runnable_in_a_row_ == runnable_when_busy) return end_rest();
  if (work_) {
    // A child that ends takes its counters along, which is a sign of life too.
    const double spent = std::abs(usage.work_seconds - work_->second);
    excess_work_ = std::max(0.0, excess_work_ + spent - share * seconds_since(work_->first));
    const double forgiven = std::min(excess_work_, credit_.value_or(0));
    excess_work_ -= forgiven;
    if (credit_) *credit_ -= forgiven;
  }
  if (excess_work_ > tolerated_work_seconds) end_rest();
  work_ = {Time::clock::now(), usage.work_seconds};
}

void WatchedRank::note_traffic(double bytes, double resting_bytes_per_second) {
  if (traffic_ && std::abs(bytes - traffic_->second) > resting_bytes_per_second * seconds_since(traffic_->first)) {
    busy_ = Time::clock::now();
  }
  traffic_ = {Time::clock::now(), bytes};
}

void WatchedRank::end_rest() {
  busy_ = Time::clock::now();
  excess_work_ = 0;
  work_.reset();
  credit_.reset();
}

void WatchedRank::overlook_work() { credit_ = credit_.value_or(answering_seconds); }

diagnosis::RankState WatchedRank::state(bool is_alive, const Usage& usage,
                                        std::vector<std::uint64_t>& addresses) const {
  diagnosis::RankState state{.condition = Condition::exited,
                             .idle = seconds_since(progressed_),
                             .unblocked = seconds_since(blocked_on_output_),
                             .memory_bytes = usage.memory_bytes,
                             .resting = resting(),
                             .heartbeat = heartbeats_.state()};
  const auto pulses = static_cast<double>(std::clamp<std::size_t>(pulses_, 1, pulses_kept));
  state.waiting_share = static_cast<double>(in_call_.count()) / pulses;
  state.message_share = static_cast<double>(in_message_.count()) / pulses;
  if (debugged_) state.since_debugger = is_debugged() ? 0 : seconds_since(*debugged_);
  if (!is_alive) {
    // A child of the worker's may live on.
    state.heartbeat.silence.reset();
    state.heartbeat.sections.clear();
    if (ended_) state.said.groups = ended_->told.state.said.groups;
    return state;
  }
  const auto probe = main_probe();
  if (probe) {
    Probe::Answer answer = probe->answer();
    state.pid = probe->pid();
    state.inspected = true;
    state.answered = answer.is_current;
    state.has_current_stack = answer.has_current_stack;
    state.said = std::move(answer.said);
    state.waited = probe->waiting_since() ? seconds_since(*probe->waiting_since()) : 0;
    addresses = std::move(answer.addresses);
  }
  const process::Vitals vitals =
      (probe ? probe->vitals() : std::nullopt).value_or(process::Vitals{.state = usage.state});
  if (vitals.is_stopped() || (!probe && usage.has_stopped_process)) {
    state.condition = Condition::stopped;
  } else if (is_blocked_on_output_ && !diagnosis::is_waiting(state) && vitals.state != 'R') {
    state.condition = Condition::blocked_on_output;
  } else {
    state.condition = vitals.state == 'D' ? Condition::in_kernel : Condition::running;
    // It was waiting when last heard, and may just be slow to say so again.
    if (probe && !state.answered && state.waited > 0) state.idle = std::min(state.idle, seconds_since(probe->heard()));
  }
  return state;
}

void WatchedRank::keep_stack(std::vector<diagnosis::StackFrame> stack) {
  named_stack_ = std::move(stack);
  named_at_ = Time::clock::now();
}

diagnosis::Testimony WatchedRank::testimony_of(const Probe& probe) const {
  Probe::Answer answer = probe.answer();
  const auto since = probe.waiting_since();
  const double waited = since ? std::chrono::duration<double>(probe.heard() - *since).count() : 0;
  return {probe.exception(), probe.crash(), {.pid = probe.pid(), .said = std::move(answer.said), .waited = waited}};
}

diagnosis::Testimony WatchedRank::testimony(const workers::StartedWorker& worker, bool is_alive) const {
  const auto probe = main_probe();
  if (is_alive && probe) {
    diagnosis::Testimony told = testimony_of(*probe);
    std::vector<std::uint64_t> unnamed;
    told.state = state(true, {}, unnamed);
    if (told.state.said.stack.empty() && named_at_ > progressed_) told.state.said.stack = named_stack_;
    return told;
  }
  // A large process takes a while from closing its descriptors to its end. A wrapper that lives may go on for days.
  if (!ended_ || (is_alive && ended_->told.state.pid != worker.pid)) return {};
  diagnosis::Testimony told = ended_->told;
  const bool is_last_word =
      worker.err->last_output() <= ended_->time && Time::clock::now() < ended_->time + wrapper_exit_time;
  if (told.state.pid != worker.pid && !is_last_word) told.exception.reset();
  return told;
}

}  // namespace idistrun::inspect
