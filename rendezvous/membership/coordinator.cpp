#include "rendezvous/membership/coordinator.hpp"

#include <fmt/format.h>

#include <csignal>
#include <utility>

#include "rendezvous/protocol/wording.hpp"

namespace idistrun::membership {
namespace {

using namespace std::chrono_literals;
using State = Roster::State;

// A node that is restarted in a loop must not fill the log of a week-long job.
constexpr int refusals_shown = 10;
// Late nodes tend to come together, and each regrouping costs the job its progress since the last checkpoint.
constexpr Duration longest_growth_wait = 5s;

}  // namespace

Coordinator::Coordinator(Context& context, Consensus& consensus, const std::optional<ElectionResult>& victory)
    : context_(context),
      consensus_(consensus),
      sessions_(context, consensus),
      roster_(context.config.hello),
      job_state_{.max_restarts = context.config.max_restarts, .serves_store = context.config.serves_store},
      gathering_(context),
      stale_workers_(context) {
  if (context.is_elastic() && consensus.meets_at_endpoints()) gathering_.wait_at_least(founder_wait);
  if (!victory) return;
  leadership_ = consensus.lead(*victory);
  has_changed_ = true;
  const ClusterState& last = victory->cluster_state;
  if (!context.is_elastic() || victory->is_founder) return;
  job_state_ = last.job_state;
  for (const SampledNode& sampled : last.job_state.sampled_nodes) {
    if (sampled.has_finished) note_finished({job_state_.generation, sampled.node_rank, job_state_.node_count});
  }
  gathering_.wait_at_least(successor_wait);
  // A registry's entry may be all that is left of its job. That shows when a node of it turns up.
  if (!victory->is_newcomer) begin();
  if (!victory->is_newcomer && job_state_.reason.kind == Reason::Kind::coordinator_replaced)
    context.assign(Setback{job_state_.reason, "root cause: " + describe(job_state_.reason), rendezvous_failure_code});
  for (int node_rank = 0; node_rank < job_state_.node_count; ++node_rank)
    stale_workers_.add(node_rank, victory->vacated);
}

void Coordinator::admit(ConnectionId connection, const Hello& hello, const Route& route) {
  // A node that has gone straight on to its next job searches again, and finds the port free.
  if (phase_ == Phase::finished) return context_.hang_up(connection);
  if (!hello.job.empty() && !(leadership_ && leadership_->admits(hello))) return context_.hang_up(connection);
  if (const auto earlier = sessions_.peer_named(hello.id)) {
    sessions_.dismiss(*earlier, {Disconnect::Kind::gave_up}, false);
    take_losses();
  }
  if (const auto objection = roster_.objection(hello, has_begun_); objection && hello.id != context_.id()) {
    return refuse(connection, *objection);
  }
  const PeerId peer = sessions_.open(connection, hello, route);
  roster_.add(peer, hello, route);
  context_.assign(Joined{hello.host, hello.workers});
  note_change();
  if (leadership_) leadership_->attend(hello.id);
  if (!has_begun_ && hello.last_generation.generation != unstated) begin();
  if (shares_cluster_state()) sessions_.send(peer, cluster_state_for(hello.id, leadership_->cluster_state()));
  if (has_begun_ && std::ssize(roster_.nodes()) >= job_state_.other_nodes) gathering_.expect_no_more();
  if (hello.is_leaving) let_leave(peer);
  if (hello.has_finished) note_finished(hello.last_generation);
  if (!hello.is_working) note_ready(peer);
  pause_.was_signalled = pause_.was_signalled || hello.had_pause_signal;
  if (hello.wants_pause) on(peer, Notify{pause_signal});
}

void Coordinator::note_change() {
  has_changed_ = true;
  gathering_.note_news();
}

void Coordinator::refuse(ConnectionId connection, const std::string& reason) {
  context_.reply(connection, node_failure(Finish::Kind::refused, reason));
  if (++refusals_ <= refusals_shown) context_.warn("refused a node: " + reason);
}

void Coordinator::note_finished(const LastGeneration& last_generation) {
  if (last_generation.generation != job_state_.generation) return;
  finished_.node_ranks.insert(last_generation.node_rank);
  finished_.node_count = std::max(finished_.node_count, last_generation.node_count);
  for (SampledNode& sampled : job_state_.sampled_nodes) {
    if (sampled.node_rank == last_generation.node_rank) sampled.has_finished = has_changed_ = true;
  }
}

void Coordinator::note_ready(PeerId peer) {
  if (roster_.nodes().at(peer).state == State::busy) roster_.set(peer, State::ready);
  const Roster::Node& node = roster_.nodes().at(peer);
  if (node.last_generation.generation == job_state_.generation) stale_workers_.clear(node.last_generation.node_rank);
  // It may never have heard of its place.
  for (const SampledNode& sampled : job_state_.sampled_nodes) {
    if (sampled.contact.id == node.hello.id) stale_workers_.clear(sampled.node_rank);
  }
  note_change();
  if (phase_ == Phase::gathering || node.state == State::leaving) return;
  sessions_.send(peer, Waiting{.what = Waiting::For::vacancy});
  const Duration wait = roster_.is_full() ? 0s : std::min(context_.config.last_call, longest_growth_wait);
  growth_at_ = std::min(growth_at_, context_.now + wait);
}

bool Coordinator::take(const Event& event) {
  if (const auto* received = std::get_if<Received>(&event)) {
    const auto peer = sessions_.peer_on(received->connection);
    if (peer) hear(*peer, received->message);
    return peer.has_value();
  }
  if (const auto* closed = std::get_if<Closed>(&event); closed && sessions_.peer_on(closed->connection)) {
    sessions_.on(*closed, has_begun_);
  } else if (const auto* answered = std::get_if<Answered>(&event);
             answered && sessions_.is_probe(answered->connection)) {
    sessions_.on(*answered);
  } else if (const auto* failed = std::get_if<Unanswered>(&event); failed && sessions_.is_probe(failed->connection)) {
    sessions_.on(*failed);
  } else if (const auto* exchanged = std::get_if<Exchanged>(&event); exchanged && leadership_) {
    leadership_->on(*exchanged);
  } else {
    return stale_workers_.take(event);
  }
  return true;
}

void Coordinator::hear(PeerId peer, const Message& message) {
  if (leadership_) leadership_->hear(roster_.nodes().at(peer).hello.id, message);
  sessions_.hear(peer, message, leadership_ && context_.is_elastic() ? leadership_->age() : 0s);
  if (phase_ == Phase::finished) return;
  std::visit(
      [&](const auto& each) {
        if constexpr (requires { this->on(peer, each); }) on(peer, each);
      },
      message);
}

void Coordinator::on(PeerId peer, const Failed& message) {
  if (message.generation != job_state_.generation || phase_ == Phase::recording || !generation_.is_busy(peer)) return;
  generation_.note_failure(peer);
  teardown_.began = std::min(teardown_.began, context_.now);
  if (phase_ != Phase::running) return;
  if (message.certain) {
    teardown_.has_certain_failure = true;
    stop(SIGTERM, false);
  } else {
    teardown_.culprit_deadline = std::min(teardown_.culprit_deadline, context_.now + culprit_wait);
  }
}

void Coordinator::on(PeerId peer, const Done& message) {
  const LastGeneration& last_generation = roster_.nodes().at(peer).last_generation;
  if (message.has_finished && message.generation == last_generation.generation) note_finished(last_generation);
  if (!generation_.has(peer)) return message.lingers ? void() : note_ready(peer);
  if (message.generation == job_state_.generation) generation_.end_lingering(peer);
  if (message.generation == job_state_.generation && phase_ != Phase::recording && generation_.is_busy(peer)) {
    generation_.note_end(peer, message.evidence);
    if (message.lingers) generation_.note_lingering(peer);
  }
}

void Coordinator::on(PeerId peer, const Interrupt& message) {
  if ((message.leaves && let_leave(peer)) || !has_begun_) return;
  if (phase_ == Phase::gathering || phase_ == Phase::recording) {
    Finish result =
        interrupted(message, roster_.host(peer), restart_at_ ? Finish::Stage::restarting : Finish::Stage::regrouping);
    if (restart_at_) result.text = describe(job_state_.reason);
    return finish(result);
  }
  const bool first = !teardown_.ending.interruption;
  if (first) {
    teardown_.ending.interruption = {message, roster_.host(peer), generation_.has_failures()};
    teardown_.interrupted_at = context_.now;
  }
  // A second Ctrl-C on another node, as opposed to one that was sent to all nodes together.
  const bool insists = message.signal == SIGKILL ||
                       (message.signal == SIGINT && context_.now - teardown_.interrupted_at > SignalMerger::window);
  if (insists && !std::exchange(teardown_.has_killed, true)) {
    sessions_.hurry();
    stop(SIGKILL, message.delivered);
  } else if (first) {
    stop(message.signal, message.delivered);
  }
}

bool Coordinator::let_leave(PeerId peer) {
  if (roster_.nodes().at(peer).state == State::leaving) return true;
  const bool is_under_way = phase_ == Phase::running || phase_ == Phase::stopping;
  // Also when its own workers have finished, the others need the coordinator and the store.
  const bool is_needed =
      is_under_way && (generation_.is_busy(peer) || peer == local_peer || generation_.has_store(peer));
  if (!context_.is_elastic() ||
      (is_needed && (teardown_.ending.interruption || !may_regroup() || !roster_.can_spare(peer)))) {
    return false;
  }
  roster_.set(peer, State::leaving);
  leavers_.insert(peer);
  teardown_.holds_all_leavers = teardown_.holds_all_leavers && generation_.has(peer);
  note_change();
  if (is_needed) regroup({Reason::Kind::node_left, roster_.host(peer)});
  if (phase_ == Phase::recording) {
    phase_ = Phase::gathering;
    generation_ = {};
  }
  return true;
}

void Coordinator::on(PeerId peer, const Notify& message) {
  if (message.signal == pause_signal) {
    if (!std::exchange(pause_.was_signalled, true)) pause_.saving_end = context_.now + saving_time;
    pause_.is_final = pause_.is_final || phase_ != Phase::running || generation_.has_failures();
  }
  if (!message.delivered && signals_.is_new(message.signal, peer, context_.now)) sessions_.broadcast(message);
}

void Coordinator::on(PeerId peer, const Note& message) {
  if (message.generation != job_state_.generation || !generation_.has(peer)) return;
  if (const auto* request = std::get_if<SwapRequest>(&message.body)) return swap_straggler(request->reason);
  const auto& nodes = generation_.by_node_rank();
  const auto [first, last] =
      message.to == Note::everyone ? std::pair(nodes.begin(), nodes.end()) : nodes.equal_range(message.to);
  for (auto node = first; node != last; ++node) sessions_.send(node->second, message);
}

void Coordinator::take_losses() {
  for (const ServerSessions::Loss& loss : sessions_.take_losses()) lose(loss);
}

void Coordinator::lose(const ServerSessions::Loss& loss) {
  const auto& [peer, how, vacated] = loss;
  const std::string host = roster_.host(peer);
  if (leadership_ && phase_ != Phase::finished) leadership_->depart(roster_.nodes().at(peer).hello.id);
  // An agent that was given up may be back with its workers still stopping, and then be gone for certain.
  const LastGeneration last_generation = roster_.nodes().at(peer).last_generation;
  if (last_generation.generation == job_state_.generation && vacated <= context_.now)
    stale_workers_.clear(last_generation.node_rank);
  const bool was_leaving = roster_.nodes().at(peer).state == State::leaving;
  roster_.remove(peer);
  leavers_.erase(peer);
  note_change();
  if (phase_ == Phase::finished) return;
  if (restart_at_ && !context_.is_elastic()) return call_off_restart(lost(Reason::Kind::node_lost, host, how));
  if (phase_ == Phase::recording && generation_.has(peer)) {
    phase_ = Phase::gathering;
    generation_ = {};
  }
  if (generation_.end_lingering(peer) && context_.is_elastic()) {
    stale_workers_.add(generation_.participations().at(peer).start.place.node_rank, vacated);
  }
  if (!generation_.is_busy(peer)) {
    // If its workers have finished, the others may finish too.
    if (was_leaving || generation_.has(peer)) return;
    return context_.warn(has_begun_ ? fmt::format("{}, which had no workers, was lost: {}", host, describe(how))
                                    : fmt::format("{} left before the job started: {}", host, describe(how)));
  }
  const NodeAssignment& place = generation_.participations().at(peer).start.place;
  teardown_.ending.lost.push_back({place, how});
  if (context_.is_elastic()) stale_workers_.add(place.node_rank, vacated);
  generation_.note_end(peer, std::nullopt);
  if (phase_ == Phase::running) stop(SIGTERM, false);
}

void Coordinator::tell_of_wait() {
  if (!gathering_.take_news()) return;
  JoinStatus status = roster_.status();
  if (!stale_workers_.is_empty()) status.stale_node_rank = stale_workers_.first();
  status.running_on = gathering_.held_by();
  sessions_.broadcast(
      Waiting{status, has_begun_ ? Waiting::For::next_generation : Waiting::For::first_generation, gathering_.left()});
}

std::optional<Disconnect> Coordinator::lapse() const {
  // A job that keeps its size needs the registry only to meet.
  if (!leadership_ || phase_ == Phase::finished || (has_begun_ && !context_.is_elastic())) return std::nullopt;
  return leadership_->lapse();
}

bool Coordinator::is_done() const {
  if (phase_ != Phase::finished || !sessions_.is_empty()) return false;
  return !leadership_ || !leadership_->outlives_job() || leadership_->is_settled() || leadership_->lapse() ||
         context_.now >= farewell_end_;
}

void Coordinator::end(const Goodbye& goodbye) {
  sessions_.end(goodbye);
  stale_workers_.end();
}

}  // namespace idistrun::membership
