#include "rendezvous/membership/member.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "rendezvous/protocol/signal_merger.hpp"
#include "rendezvous/protocol/wording.hpp"

namespace idistrun::membership {
namespace {

using namespace std::chrono_literals;

constexpr auto first_report = 3s;
constexpr auto longest_report_gap = 5min;

// The coordinator knows better who is missing, and may still start a smaller job, so it gets to speak first.
constexpr auto coordinator_head_start = 1s;

}  // namespace

Member::Member(Context& context, const Consensus& consensus, std::optional<ClientSession>& session)
    : context_(context),
      consensus_(consensus),
      session_(session),
      status_("looking for the other nodes"),
      lease_start_(context.now),
      time_limit_(context.config.time_limit ? context.now + *context.config.time_limit : never),
      waiting_since_(context.now),
      wait_end_(context.now + context.config.join_timeout),
      next_report_(context.now + context.config.quiet_start + first_report) {}

Hello Member::hello() const {
  Hello hello = context_.config.hello;
  if (consensus_.cluster_state()) hello.job = consensus_.cluster_state()->job;
  hello.term = consensus_.term();
  if (start_ && is_forsaken_) hello.twin_generation = start_->generation;
  if (start_ && !is_forsaken_)
    hello.last_generation = {start_->generation, start_->place.node_rank, start_->node_count};
  hello.has_finished = has_finished_;
  hello.is_leaving = is_leaving();
  hello.is_working = phase_ == Phase::working;
  hello.had_pause_signal = pause_signal_at_.has_value();
  hello.wants_pause = wants_pause_;
  return hello;
}

Goodbye Member::goodbye() const {
  if (!has_succeeded_ || !consensus_.cluster_state()) return {};
  const int own = start_ && !is_forsaken_ ? start_->generation : unstated;
  return {.job = consensus_.cluster_state()->job,
          .succeeded = std::max({own, consensus_.cluster_state()->job_state.generation, consensus_.succeeded()})};
}

std::optional<JobState> Member::job_state() const {
  if (!has_begun_) return std::nullopt;
  const Config& config = context_.config;
  if (!start_) return JobState{.max_restarts = config.max_restarts, .serves_store = config.serves_store};
  return JobState{.generation = start_->generation,
                  .node_count = start_->node_count,
                  .restarts = start_->restarts,
                  .max_restarts = start_->max_restarts,
                  .serves_store = start_->serves_store,
                  .reason = {Reason::Kind::entry_lost}};
}

void Member::note_welcome() {
  status_ = "this node has joined, and others are missing";
  leave_by_ = never;
}

void Member::hear(const Message& message) {
  if (phase_ == Phase::finished) return;
  if (const auto* waiting = std::get_if<Waiting>(&message)) hear(*waiting);
  if (const auto* start = std::get_if<Start>(&message)) hear(*start);
  if (const auto* stop = std::get_if<Stop>(&message)) hear(*stop);
  if (const auto* finish = std::get_if<Finish>(&message)) {
    if (!result_) was_told_ = session_ && !session_->is_local() && !finish->node_only;
    end_with(*finish);
  }
  if (std::holds_alternative<ClusterState>(message)) has_begun_ = true;
  if (std::holds_alternative<Released>(message) && interrupt_) end_with(own_result());
  if (const auto* notify = std::get_if<Notify>(&message)) hear(*notify);
  if (const auto* note = std::get_if<Note>(&message);
      note && start_ && !is_forsaken_ && note->generation == start_->generation) {
    context_.assign(*note);
  }
}

void Member::hear(const Waiting& message) {
  status_ = message.what != Waiting::For::vacancy
                ? describe(message.status)
                : fmt::format("the job on {} is running, and this node waits until it is needed",
                              session_->coordinator().host);
  if (message.what == Waiting::For::first_generation) return;
  has_begun_ = true;
  const bool was_spare = std::exchange(is_spare_, message.what == Waiting::For::vacancy);
  is_assigned_ = is_assigned_ && !is_spare_;
  if (is_spare_ && !was_spare) context_.warn(status_);
  wait_until(is_spare_ ? never : context_.now + message.left);
}

void Member::wait_until(Time end) {
  if (phase_ == Phase::idle) phase_ = Phase::waiting;
  if (std::exchange(wait_end_, end) != never) return;
  waiting_since_ = context_.now;
  next_report_ = context_.now + first_report;
}

void Member::hear(const Start& message) {
  if (phase_ == Phase::working)
    return end_with({.code = rendezvous_failure_code, .text = "the coordinator broke the protocol"});
  phase_ = Phase::working;
  has_begun_ = is_assigned_ = true;
  is_spare_ = is_forsaken_ = has_finished_ = false;
  wait_end_ = never;
  start_ = message;
  ending_ = {.interruption = ending_.interruption, .restarts = message.restarts};
  stop_signals_.clear();
  if (!message.serves_store) context_.actions.emplace_back(LeavePortToRank0{});
  // So that MASTER_PORT stays the job's port when the store moves to this node.
  const bool inherits_store =
      message.serves_store && message.generation > 0 && message.store_node == message.place.node_rank;
  if (inherits_store && context_.is_elastic() && consensus_.meets_at_endpoints() && context_.job_port == 0) {
    context_.actions.emplace_back(TakePort{});
  }
  context_.assign(Launch{message, session_->route_for(message)});
  // Our request crossed this start on the wire. These workers are new, so no scheduler has signalled them.
  if (interrupt_) stop_workers(interrupt_->signal, false);
  if (wants_pause_) context_.assign(SignalWorkers{pause_signal});
  if (message.repeats_pause_signal && !pause_signal_at_) pause_signal_at_ = Time();
}

void Member::hear(const Notify& message) {
  if (phase_ == Phase::working) context_.assign(SignalWorkers{message.signal});
  if (message.signal != pause_signal) return;
  pause_signal_at_ = context_.now;
  // The coordinator may be lost before it has ended the job.
  wants_pause_ = !stop_signals_.empty() && !is_spare_;
}

void Member::hear(const Stop& message) {
  has_last_stop_ = has_last_stop_ || message.is_last;
  if (start_ && message.generation == start_->generation) stop_workers(message.signal, message.delivered);
}

void Member::on(const WorkerFailed& event) { send(Failed{start_->generation, event.certain}); }

void Member::on(const WorkersGone& event) {
  is_lingering_ = event.lingers;
  has_finished_ =
      context_.is_elastic() && !is_forsaken_ && std::ssize(event.evidence.finished) == start_->place.workers;
  if (event.lingers) return send(Done{start_->generation, event.evidence, true, has_finished_});
  phase_ = wait_end_ == never && !is_spare_ ? Phase::idle : Phase::waiting;
  fence_ = never;
  if (std::exchange(is_held_, false)) context_.assign(HoldWorkers{false});
  held_stops_.clear();
  ending_.evidence = {event.evidence};
  if (result_) return end_with(*result_);
  if (is_last_) return end_with(own_result());
  send(Done{start_->generation, event.evidence, false, has_finished_});
}

void Member::on(const Interrupt& event) {
  if (!has_begun_) {
    Finish result = interrupted(event, context_.config.hello.host, Finish::Stage::before_start);
    result.text = status_;
    result.node_only = true;
    return end_with(std::move(result));
  }
  Interrupt request = event;
  if (!interrupt_) {
    request.leaves = context_.is_elastic() && (!is_assigned_ || (event.signal == SIGTERM && !event.time_limit));
    interrupt_ = request;
    ending_.interruption = {request, context_.config.hello.host};
  } else if (event.signal == SIGINT) {
    request = {.signal = SIGKILL, .leaves = interrupt_->leaves};
    is_hurried_ = true;
    if (session_) session_->hurry();
  } else {
    return;
  }
  send(request);
  // Without waiting for the coordinator's word, which a broken network could hold up.
  stop_workers(request.signal, request.delivered);
  if (!session_ || !session_->is_welcome()) go_on_alone();
}

void Member::on(const Notify& event) {
  if (event.signal != pause_signal) return has_begun_ && !event.delivered ? send(event) : void();
  const bool is_between_generations = !is_spare_ && (!start_ || !stop_signals_.empty());
  const bool delivered = event.delivered && phase_ == Phase::working;
  if (delivered) pause_signal_at_ = context_.now;
  // The coordinator passes on only the first of the copies that several nodes get together.
  const bool is_answered = pause_signal_at_ && context_.now <= *pause_signal_at_ + SignalMerger::window;
  wants_pause_ = wants_pause_ || !is_answered || is_between_generations;
  if (!has_begun_ && !(session_ && session_->is_welcome())) return pause_alone();
  send(Notify{event.signal, delivered});
}

// The other nodes should hear of it too, but the scheduler will not wait for long.
void Member::await_pause() {
  if (!wants_pause_ || (has_begun_ && session_ && session_->is_welcome())) {
    pause_by_ = never;
  } else if (context_.now >= pause_by_) {
    pause_alone();
  } else {
    pause_by_ = std::min(pause_by_, context_.now + (has_begun_ ? consensus_.succession_time() : 2 * call_timeout));
  }
}

void Member::pause_alone() {
  wants_pause_ = false;
  pause_by_ = never;
  end_with({.code = pause_code,
            .kind = Finish::Kind::paused,
            .stage = has_begun_ ? Finish::Stage::without_coordinator : Finish::Stage::before_start,
            .text = status_,
            .node_only = true});
}

void Member::on(const Note& event) {
  if (start_) send(Note{event.to, event.body, start_->place.node_rank, start_->generation});
}

void Member::lose_coordinator(const std::string& host, const Disconnect& how, Time lease_start, bool was_self) {
  if (phase_ == Phase::finished) return;
  lease_start_ = lease_start;
  if (!has_begun_) return set_status("the listening node left: " + describe(how));
  const bool is_assigned = start_ && start_->coordinator.host == host;
  ending_.lost = {{is_assigned ? start_->coordinator : NodeAssignment{host, unstated}, how}};
  fence_workers(lease_start);
  if (has_last_stop_) is_hurried_ = true;
  if (!context_.is_elastic() || interrupt_ || has_last_stop_) return go_on_alone();
  context_.warn(lost(was_self ? Reason::Kind::stepped_down : Reason::Kind::coordinator_lost, host, how));
  is_spare_ = false;
  wait_until(context_.now + context_.config.join_timeout);
}

void Member::fence_workers(Time lease_start) {
  if (context_.is_elastic() && phase_ == Phase::working)
    fence_ = std::min(fence_, lease_start + context_.timing.fence());
  mind_lease();
  if (stop_signals_.empty()) stop_workers(SIGTERM, false);
}

// A lease that has run out unnoticed may mean that the job has gone on without this node, or that all were suspended.
void Member::mind_lease() {
  if (phase_ != Phase::working || !context_.is_elastic()) return;
  if (context_.now >= fence_) return stop_workers(SIGKILL, false);
  const bool holds = fence_ == never && session_ && session_->is_lease_over();
  if (std::exchange(is_held_, holds) == holds) return;
  context_.assign(HoldWorkers{holds});
  for (const StopWorkers& stop : std::exchange(held_stops_, {})) context_.assign(stop);
}

void Member::forsake_job(const std::string& host, Time lease_start) {
  if (phase_ == Phase::finished) return;
  context_.warn(
      fmt::format("this job was started twice, and {} coordinates the older one; this node joins that", host));
  fence_workers(lease_start);
  if (has_last_stop_ || interrupt_) {
    is_hurried_ = true;
    return go_on_alone();
  }
  is_forsaken_ = true;
  has_begun_ = is_assigned_ = is_spare_ = has_finished_ = false;
  wait_until(context_.now + context_.config.join_timeout);
}

// For a node whose coordinator was lost while it sent out the verdict.
void Member::take_over_success() {
  if (consensus_.succeeded() == unstated || ending_.lost.empty()) return;
  if (!is_assigned_ || start_->generation == consensus_.succeeded()) {
    end_with(context_.config.judge({.restarts = ending_.restarts}).finish);
  } else if (start_->generation < consensus_.succeeded()) {
    give_up("the job has ended without this node");
  }
}

void Member::give_up(const std::string& reason) {
  if (wants_pause_) return pause_alone();
  if (is_leaving()) {
    is_hurried_ = true;
    return go_on_alone();
  }
  Finish result = node_failure(Finish::Kind::stated, reason);
  if (!ending_.lost.empty()) {
    const Finish loss = context_.config.judge({.lost = ending_.lost}).finish;
    result.reason = loss.reason;
    result.text = loss.text + "\n" + reason;
  }
  end_with(std::move(result));
}

Finish Member::own_result() const {
  if (!is_leaving()) {
    Finish result = context_.config.judge(ending_).finish;
    if (interrupt_ && context_.is_elastic())
      result = interrupted(*interrupt_, context_.config.hello.host, Finish::Stage::without_coordinator);
    result.node_only = context_.is_elastic();
    return result;
  }
  Finish result{.code = idist::exit_codes::of_signal(interrupt_->signal),
                .kind = Finish::Kind::left,
                .reason = {Reason::Kind::node_left, context_.config.hello.host},
                .node_only = true};
  if (interrupt_->time_limit) result.code = time_limit_code;
  if (is_assigned_)
    result.code =
        context_.config.judge({.evidence = ending_.evidence, .interruption = ending_.interruption}).finish.code;
  return result;
}

// A voter set that loses a vote while it has no coordinator may never elect one, so a leaver stays for the election.
void Member::go_on_alone() {
  if (is_leaving() && consensus_.is_voter() && !is_hurried_ && context_.now < leave_by_) {
    leave_by_ = std::min(leave_by_, context_.now + 2 * call_timeout);
    return;
  }
  is_last_ = true;
  leave_by_ = never;
  if (phase_ != Phase::working) end_with(own_result());
}

void Member::end_with(Finish result) {
  if (phase_ == Phase::finished) return;
  const bool spares_leftovers = is_lingering_ && result.code == 0 && stop_signals_.empty();
  if (phase_ == Phase::working && !spares_leftovers) {
    if (!result_) result_ = std::move(result);
    if (stop_signals_.empty()) stop_workers(SIGTERM, false);
    return;
  }
  phase_ = Phase::finished;
  if (is_held_) context_.assign(HoldWorkers{false});
  has_succeeded_ = result.code == 0 && !result.node_only;
  context_.assign(Exit{std::move(result), was_told_});
}

Time Member::wait_end() const {
  if (wait_end_ == never || !session_ || !session_->is_welcome()) return wait_end_;
  // In a job that has begun, or is about to, it is for the coordinator to end the wait.
  return has_begun_ ? never : wait_end_ + coordinator_head_start;
}

void Member::tick() {
  if (phase_ == Phase::finished) return;
  if (context_.now >= time_limit_) {
    time_limit_ = never;
    on(Interrupt{.signal = SIGTERM, .time_limit = true});
  }
  if (context_.now >= leave_by_) go_on_alone();
  await_pause();
  mind_lease();
  take_over_success();
  if (phase_ != Phase::waiting || is_spare_) return;
  if (context_.now >= wait_end()) {
    has_begun_ ? give_up("this node found no way back into the job: " + status_)
               : end_with(node_failure(Finish::Kind::timed_out, status_));
  } else if (context_.now >= next_report_) {
    report_wait();
  }
}

Time Member::deadline() const {
  if (phase_ == Phase::finished) return never;
  const bool waits = phase_ == Phase::waiting && !is_spare_;
  return std::min({time_limit_, fence_ > context_.now ? fence_ : never, leave_by_, pause_by_,
                   waits ? std::min(next_report_, wait_end()) : never});
}

void Member::report_wait() {
  const Time now = context_.now;
  next_report_ = now + std::min<Time::duration>(2 * (now - waiting_since_), longest_report_gap);
  if (now >= wait_end_) return;
  const auto left = std::chrono::round<std::chrono::seconds>(wait_end_ - now).count();
  context_.warn(fmt::format("{}; giving up in {} s\n    {}", status_, left, context_.config.advice));
}

void Member::stop_workers(int signal, bool delivered) {
  if (phase_ != Phase::working || std::ranges::count(stop_signals_, signal) > 0) return;
  stop_signals_.push_back(signal);
  const StopWorkers stop{signal, delivered};
  (is_held_ && signal != SIGKILL) ? held_stops_.push_back(stop) : context_.assign(stop);
}

void Member::send(const Message& message) {
  if (session_) session_->send(message);
}

}  // namespace idistrun::membership
