#include "rendezvous/membership/coordinator.hpp"

#include <fmt/format.h>

#include <climits>
#include <csignal>
#include <utility>

namespace idistrun::membership {
namespace {

// A node that is restarted in a loop must not fill the log of a week-long job.
constexpr int refusals_shown = 10;

}  // namespace

Coordinator::Coordinator(Config config) : config_(std::move(config)), liveness_(config_.node_timeout) {}

std::vector<Coordinator::Action> Coordinator::step(const Event& event, Time now) {
  now_ = now;
  if (phase_ != Phase::finished) std::visit([this](const auto& each) { on(each); }, event);
  return std::exchange(actions_, {});
}

std::optional<Time> Coordinator::deadline() const {
  if (phase_ == Phase::finished || !roster_) return std::nullopt;
  std::optional<Time> earliest = culprit_deadline_;
  const auto consider = [&](Time time) { earliest = std::min(earliest.value_or(time), time); };
  if (phase_ == Phase::gathering) consider(std::min(config_.join_deadline, last_call_end_.value_or(Time::max())));
  if (peers_.size() > 1 || roster_changed_) consider(next_beat_);
  return earliest;
}

void Coordinator::on(const Received& event) {
  const auto peer = peers_.find(event.peer);
  if (peer == peers_.end()) {
    if (const auto* hello = std::get_if<Hello>(&event.message)) return admit(event.peer, *hello, event.route);
    actions_.emplace_back(Disconnect{event.peer});
    return;
  }
  if (liveness_.was_reported(std::exchange(peer->second.silent_beats, 0))) {
    actions_.emplace_back(Warn{fmt::format("{} answers again", host(event.peer))});
  }
  if (phase_ != Phase::gathering) std::visit([&](const auto& message) { on(event.peer, message); }, event.message);
}

void Coordinator::on(const Disconnected& event) {
  if (peers_.contains(event.peer)) lose(event.peer, event.how);
}

void Coordinator::on(const Tick& /*event*/) {
  if (now_ >= next_beat_) beat();
  if (culprit_deadline_ && now_ >= *culprit_deadline_) stop(SIGTERM, false);
  if (phase_ != Phase::gathering || !roster_) return;
  if (last_call_end_ && now_ >= std::min(*last_call_end_, config_.join_deadline)) {
    start_first_generation();
  } else if (now_ >= config_.join_deadline) {
    finish({rendezvous_failure_code, "rendezvous timed out: " + roster_->status()});
  }
}

void Coordinator::on(PeerId peer, const Hello& /*message*/) {
  actions_.emplace_back(Disconnect{peer});
  lose(peer, "it broke the protocol");
}

void Coordinator::on(PeerId peer, const Failed& message) {
  if (message.generation != generation_) return;
  if (auto& order = peers_.at(peer).failure_order; !order) order = failures_++;
  if (phase_ != Phase::running) return;
  if (message.certain) {
    stop(SIGTERM, false);
  } else if (!culprit_deadline_) {
    culprit_deadline_ = now_ + culprit_wait;
  }
}

void Coordinator::on(PeerId peer, const Done& message) {
  auto& evidence = peers_.at(peer).evidence;
  if (message.generation != generation_ || evidence) return;
  evidence = message.evidence;
  --busy_nodes_;
  conclude_if_all_done();
}

void Coordinator::on(PeerId peer, const Interrupt& message) {
  const bool first = !ending_.interruption;
  if (first) {
    ending_.interruption = {message, host(peer), failures_ > 0};
    interrupted_at_ = now_;
  }
  // A second Ctrl-C on another node, as opposed to one that was sent to all nodes together.
  const bool insists =
      message.signal == SIGKILL || (message.signal == SIGINT && now_ - interrupted_at_ > SignalMerger::window);
  if (insists) liveness_.hurry();
  if (first || insists) stop(insists ? SIGKILL : message.signal, message.delivered);
}

void Coordinator::on(PeerId peer, const Notify& message) {
  if (signals_.is_new(message.signal, peer, now_)) broadcast(message);
}

void Coordinator::on(PeerId /*peer*/, const Note& message) {
  for (const auto& [id, peer] : peers_) {
    if (message.to == Note::everyone || message.to == peer.start.place.node_rank)
      actions_.emplace_back(Send{id, message});
  }
}

void Coordinator::admit(PeerId peer, const Hello& hello, const Route& route) {
  if (!roster_) {
    roster_.emplace(hello);
    next_beat_ = now_ + liveness_.interval();
  } else if (const auto objection = roster_->objection(hello)) {
    return refuse(peer, *objection);
  } else if (phase_ != Phase::gathering) {
    return refuse(peer, fmt::format("the job on {} has started with {} nodes, and has no room for {}; give another job "
                                    "another port",
                                    roster_->terms().host, roster_->size(), hello.host));
  } else {
    roster_->add(peer, {hello, route});
  }
  peers_.emplace(peer, Peer{});
  actions_.emplace_back(NoteJoin{hello.host, hello.workers});
  count_nodes();
}

void Coordinator::refuse(PeerId peer, const std::string& reason) {
  actions_.emplace_back(Send{peer, Finish{rendezvous_failure_code, "refused: " + reason}});
  actions_.emplace_back(Disconnect{peer});
  if (++refusals_ <= refusals_shown) actions_.emplace_back(Warn{"refused a node: " + reason});
}

void Coordinator::count_nodes() {
  roster_changed_ = true;
  if (roster_->size() == roster_->terms().max_nodes) {
    start_first_generation();
  } else if (roster_->size() < roster_->terms().min_nodes) {
    last_call_end_.reset();
  } else if (!last_call_end_) {
    last_call_end_ = now_ + config_.last_call;
  }
}

// News of the roster rides on the beat. Sent at each join, it would cost the square of the node count.
void Coordinator::beat() {
  next_beat_ = now_ + liveness_.interval();
  broadcast(std::exchange(roster_changed_, false) ? ToMember(Waiting{roster_->status()}) : Heartbeat{});

  std::vector<std::pair<PeerId, long>> lost;
  for (auto& [id, peer] : peers_) {
    if (id == local_peer) continue;
    const auto finding = liveness_.judge(++peer.silent_beats);
    if (finding == Liveness::Finding::lost) lost.emplace_back(id, liveness_.seconds(peer.silent_beats));
    if (finding == Liveness::Finding::newly_silent) {
      actions_.emplace_back(Warn{fmt::format("{} has been silent for {} s; it is given up at --node-timeout", host(id),
                                             liveness_.seconds(peer.silent_beats))});
    }
  }
  for (const auto& [id, seconds] : lost) {
    if (phase_ == Phase::finished) break;
    actions_.emplace_back(Disconnect{id});
    lose(id, fmt::format("it was silent for {} s", seconds));
  }
}

void Coordinator::lose(PeerId peer, const std::string& how) {
  const Peer state = std::move(peers_.extract(peer).mapped());
  if (phase_ == Phase::gathering) {
    actions_.emplace_back(Warn{fmt::format("{} left before the job started: {}", host(peer), how)});
    roster_->remove(peer);
    return count_nodes();
  }
  if (state.evidence) {
    // Its workers have finished, so the others may finish too. Only a restart has become impossible.
    departed_evidence_.emplace(state.failure_order.value_or(INT_MAX), *state.evidence);
    return;
  }
  ending_.lost.push_back({state.start.place, how});
  --busy_nodes_;
  if (phase_ == Phase::running) stop(SIGTERM, false);
  conclude_if_all_done();
}

void Coordinator::start_first_generation() {
  roster_changed_ = false;
  for (auto& [peer, start] : roster_->assign()) peers_.at(peer).start = std::move(start);
  // Rank 0 is about to bind the job's port. The connections that we have accepted on it stay open.
  if (!config_.serves_store) actions_.emplace_back(ReleasePort{true});
  start_generation({});
}

void Coordinator::start_generation(const std::string& reason) {
  phase_ = Phase::running;
  busy_nodes_ = roster_->size();
  failures_ = 0;
  culprit_deadline_.reset();
  if (config_.serves_store) {
    OpenStore store;
    for (const auto& [_, node] : roster_->nodes()) {
      if (!node.route.node_address.empty()) store.node_addresses.push_back(node.route.node_address);
    }
    actions_.emplace_back(std::move(store));
  }
  for (auto& [id, peer] : peers_) {
    peer.evidence.reset();
    peer.failure_order.reset();
    Start start = peer.start;
    start.generation = generation_;
    start.restarts = ending_.restarts;
    start.max_restarts = config_.max_restarts;
    start.serves_store = config_.serves_store;
    start.reason = reason;
    actions_.emplace_back(Send{id, std::move(start)});
  }
}

void Coordinator::stop(int signal, bool delivered) {
  phase_ = Phase::stopping;
  culprit_deadline_.reset();
  broadcast(Stop{generation_, signal, delivered});
}

void Coordinator::conclude_if_all_done() {
  if (busy_nodes_ > 0) return;
  auto evidence = std::exchange(departed_evidence_, {});
  for (auto& [_, peer] : peers_) evidence.emplace(peer.failure_order.value_or(INT_MAX), std::move(*peer.evidence));
  ending_.evidence.clear();
  for (auto& [_, text] : evidence) ending_.evidence.push_back(std::move(text));

  const Ruling ruling = config_.judge(ending_);
  const bool complete = std::ssize(peers_) == roster_->size();
  if (!ruling.restart_reason || !complete || ending_.interruption || ending_.restarts >= config_.max_restarts) {
    return finish(ruling.finish);
  }
  ++generation_;
  ++ending_.restarts;
  start_generation(*ruling.restart_reason);
}

void Coordinator::finish(const Finish& result) {
  phase_ = Phase::finished;
  // First, or a node that goes straight on to its next job could reach this one again.
  actions_.emplace_back(ReleasePort{false});
  broadcast(result);
}

void Coordinator::broadcast(const ToMember& message) {
  for (const auto& [peer, _] : peers_) actions_.emplace_back(Send{peer, message});
}

}  // namespace idistrun::membership
