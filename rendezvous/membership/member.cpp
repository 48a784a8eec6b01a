#include "rendezvous/membership/member.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <utility>

namespace idistrun::membership {
namespace {

using namespace std::chrono_literals;

constexpr auto first_report = 3s;
constexpr auto longest_report_gap = 5min;

// The coordinator knows better who is missing, and may still start a smaller job, so it gets to speak first.
constexpr auto courtesy = 1s;

}  // namespace

Member::Member(Config config, Time now)
    : config_(std::move(config)),
      liveness_(config_.node_timeout),
      status_("looking for the other nodes"),
      began_(now),
      next_report_(now + first_report) {}

std::vector<Member::Action> Member::step(const Event& event, Time now) {
  now_ = now;
  if (phase_ != Phase::finished) std::visit([this](const auto& each) { on(each); }, event);
  return std::exchange(actions_, {});
}

std::optional<Time> Member::deadline() const {
  if (phase_ == Phase::finished) return std::nullopt;
  std::optional<Time> earliest = config_.time_limit;
  const auto consider = [&](Time time) { earliest = std::min(earliest.value_or(time), time); };
  if (joining()) consider(std::min(next_report_, config_.join_deadline + (connected_ ? courtesy : 0s)));
  if (beating()) consider(next_beat_);
  return earliest;
}

void Member::on(const StillSearching& event) {
  if (phase_ == Phase::searching) status_ = event.status;
}

void Member::on(const Connected& event) {
  phase_ = Phase::waiting;
  connected_ = true;
  local_ = event.local;
  silent_beats_ = 0;
  next_beat_ = now_ + liveness_.interval();
  status_ = "this node has joined, and others are missing";
  send(config_.hello);
}

void Member::on(const Disconnected& event) {
  if (!std::exchange(connected_, false)) return;
  if (joining()) {
    phase_ = Phase::searching;
    status_ = "the listening node left: " + event.how;
    actions_.emplace_back(SearchAgain{});
    return;
  }
  ending_.lost.push_back({start_.coordinator, event.how});
  if (phase_ == Phase::idle) return exit_without_coordinator();
  if (stop_signals_.empty()) stop_workers(SIGTERM, false);
}

void Member::on(const Received& event) {
  if (!connected_) return;
  if (liveness_.was_reported(std::exchange(silent_beats_, 0))) {
    actions_.emplace_back(Warn{"the coordinator answers again"});
  }
  std::visit([this](const auto& message) { hear(message); }, event.message);
}

void Member::on(const WorkerFailed& event) { send(Failed{start_.generation, event.certain}); }

void Member::on(const WorkersGone& event) {
  phase_ = Phase::idle;
  ending_.evidence = {event.evidence};
  if (early_finish_) return exit(*early_finish_);
  if (!connected_) return exit_without_coordinator();
  send(Done{start_.generation, event.evidence});
}

void Member::on(const Interrupt& event) {
  if (joining()) {
    if (event.time_limit) return exit({time_limit_code, "--time-limit ran out before the job started: " + status_});
    return exit({128 + event.signal, "interrupted before the job started: " + status_});
  }
  Interrupt request = event;
  if (!interrupt_) {
    interrupt_ = request;
    ending_.interruption = {request, config_.hello.host};
  } else if (event.signal == SIGINT) {
    request = {.signal = SIGKILL};
    liveness_.hurry();
  } else {
    return;
  }
  send(request);
  // Without waiting for the coordinator's word, which a broken network could hold up.
  stop_workers(request.signal, request.delivered);
}

void Member::on(const Notify& event) {
  if (!joining()) send(event);
}

void Member::on(const Note& event) {
  if (!joining()) send(Note{event.to, event.text, start_.place.node_rank, start_.generation});
}

void Member::hear(const Note& message) {
  if (!joining() && message.generation == start_.generation) actions_.emplace_back(message);
}

void Member::on(const Tick& /*event*/) {
  if (config_.time_limit && now_ >= *config_.time_limit) {
    config_.time_limit.reset();
    on(Interrupt{.signal = SIGTERM, .time_limit = true});
  }
  if (beating() && now_ >= next_beat_) beat();
  if (!joining()) return;
  if (now_ >= config_.join_deadline + (connected_ ? courtesy : 0s)) {
    exit({rendezvous_failure_code, "rendezvous timed out: " + status_});
  } else if (now_ >= next_report_) {
    report_wait();
  }
}

void Member::hear(const Waiting& message) { status_ = message.status; }

void Member::hear(const Start& message) {
  if (phase_ == Phase::working) return on(Disconnected{"it broke the protocol"});
  phase_ = Phase::working;
  start_ = message;
  ending_.restarts = message.restarts;
  stop_signals_.clear();
  actions_.emplace_back(Launch{message});
  // Our request crossed this restart on the wire. These workers are new, so no scheduler has signalled them.
  if (interrupt_) stop_workers(interrupt_->signal, false);
}

void Member::hear(const Stop& message) {
  if (message.generation == start_.generation) stop_workers(message.signal, message.delivered);
}

void Member::hear(const Notify& message) {
  if (phase_ == Phase::working) actions_.emplace_back(SignalWorkers{message.signal});
}

void Member::hear(const Finish& message) {
  if (phase_ != Phase::working) return exit(message);
  connected_ = false;
  early_finish_ = message;
  stop_workers(SIGTERM, false);
}

void Member::beat() {
  next_beat_ = now_ + liveness_.interval();
  send(Heartbeat{});
  const auto finding = liveness_.judge(++silent_beats_);
  const long seconds = liveness_.seconds(silent_beats_);
  if (finding == Liveness::Finding::lost) on(Disconnected{fmt::format("it was silent for {} s", seconds)});
  if (finding == Liveness::Finding::newly_silent) {
    const std::string name = joining() ? "the listening node" : start_.coordinator.host;
    actions_.emplace_back(
        Warn{fmt::format("{} has been silent for {} s; it is given up at --node-timeout", name, seconds)});
  }
}

void Member::report_wait() {
  next_report_ = now_ + std::min<Time::duration>(2 * (now_ - began_), longest_report_gap);
  if (now_ >= config_.join_deadline) return;
  const auto left = std::chrono::round<std::chrono::seconds>(config_.join_deadline - now_).count();
  actions_.emplace_back(Warn{fmt::format("{}; giving up in {} s\n    {}", status_, left, config_.advice)});
}

void Member::stop_workers(int signal, bool delivered) {
  if (phase_ != Phase::working || std::ranges::count(stop_signals_, signal) > 0) return;
  stop_signals_.push_back(signal);
  actions_.emplace_back(StopWorkers{signal, delivered});
}

void Member::send(ToCoordinator message) {
  if (connected_) actions_.emplace_back(Send{std::move(message)});
}

void Member::exit(Finish result) {
  phase_ = Phase::finished;
  connected_ = false;
  actions_.emplace_back(Exit{std::move(result)});
}

void Member::exit_without_coordinator() { exit(config_.judge(ending_).finish); }

}  // namespace idistrun::membership
