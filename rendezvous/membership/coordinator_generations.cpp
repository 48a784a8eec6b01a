// The part of the coordinator that gathers, starts and concludes generations.
#include <algorithm>
#include <csignal>
#include <utility>

#include "rendezvous/membership/coordinator.hpp"
#include "rendezvous/protocol/wording.hpp"

namespace idistrun::membership {

using State = Roster::State;

void Coordinator::advance() {
  for (const NodeId& id : std::exchange(context_.deaths, {})) sessions_.note_gone(id);
  sessions_.tick();
  take_losses();
  if (leadership_) leadership_->tick();
  if (lapse()) return;
  if (context_.now >= teardown_.culprit_deadline) stop(SIGTERM, false);
  if (phase_ == Phase::running && context_.now >= growth_at_) consider_growth();
  if ((phase_ == Phase::running || phase_ == Phase::stopping) && generation_.is_over()) conclude();
  if (pause_.is_final) pause();
  if (restart_at_ && context_.now >= *restart_at_) {
    restart_at_.reset();
    gathering_.restart();
  }
  if (phase_ == Phase::gathering && !pause_.is_final && !restart_at_) gather();
  if (phase_ == Phase::finished && leadership_ && leadership_->outlives_job()) close_entry();
  if (leadership_) record();

  const bool is_settled = !context_.is_elastic() || !leadership_ || leadership_->is_settled();
  if (phase_ == Phase::recording && is_settled) start_generation();
  // Not before the voter set can do without them.
  if (phase_ != Phase::finished && is_settled && !has_changed_ && !(leadership_ && leadership_->awaits_voter()))
    release_leavers();
  if (leadership_) leadership_->tick();
}

// While the job stops they stay, since the TERM may be on its way to all nodes, and they are owed the verdict then.
void Coordinator::release_leavers() {
  // Each node's last word would else go through them all.
  if (std::exchange(teardown_.holds_all_leavers, phase_ == Phase::stopping) && phase_ == Phase::stopping) return;
  std::erase_if(leavers_, [&](PeerId peer) {
    const bool is_held =
        peer == local_peer || generation_.is_busy(peer) || (phase_ == Phase::stopping && generation_.has(peer));
    if (is_held && phase_ != Phase::gathering) return false;
    sessions_.send(peer, Released{});
    return true;
  });
}

Time Coordinator::deadline() const {
  Time earliest =
      std::min({sessions_.deadline(), teardown_.culprit_deadline, leadership_ ? leadership_->deadline() : never});
  if (phase_ == Phase::finished && farewell_end_ > context_.now) earliest = std::min(earliest, farewell_end_);
  if (phase_ == Phase::running) earliest = std::min(earliest, growth_at_);
  if (phase_ != Phase::gathering) return earliest;
  if (restart_at_) return std::min(earliest, *restart_at_);
  return std::min(earliest, pause_.is_final ? gathering_.wait_end() : gathering_.deadline(!stale_workers_.is_empty()));
}

void Coordinator::begin() {
  has_begun_ = is_regrouping_ = true;
  gathering_.renew_timeout();
  if (leadership_ || !context_.is_elastic()) return;
  leadership_ = consensus_.lead({.cluster_state = {.job_state = job_state_}, .confirmed = context_.now});
}

void Coordinator::gather() {
  // A node was lost, or the coordinator, but only after its workers were done.
  if (has_begun_ && finished_.node_count > 0 && std::ssize(finished_.node_ranks) == finished_.node_count) {
    return finish(context_.config.judge({.restarts = job_state_.restarts}).finish);
  }
  stale_workers_.look(job_state_.sampled_nodes);
  if (!has_begun_ && !stale_workers_.is_empty()) stale_workers_.look_for_survivors(job_state_.sampled_nodes);
  if (stale_workers_.is_empty() && std::exchange(job_state_.node_count, 0) > 0) note_change();
  const auto own = roster_.nodes().find(local_peer);
  if (own == roster_.nodes().end() || own->second.state == State::leaving) return tell_of_wait();

  const Roster::Size size = roster_.available();
  const bool suffices = roster_.suffices(size) && (has_begun_ || size.workers >= context_.config.first_workers);
  suffices ? gathering_.call_last(has_begun_ ? Duration() : context_.config.last_call) : gathering_.cancel_last_call();
  const bool is_due =
      gathering_.is_over() || (suffices && roster_.is_full() && (has_begun_ || gathering_.has_waited()));
  if (!is_due || !stale_workers_.is_empty() || gathering_.is_held()) return tell_of_wait();

  const std::vector<PeerId> chosen = roster_.choose();
  if (suffices && roster_.suffices(roster_.size_of(chosen))) {
    if (!has_begun_) {
      job_state_ = {.max_restarts = context_.config.max_restarts, .serves_store = context_.config.serves_store};
      finished_ = {};
      begin();
      is_regrouping_ = false;
    }
    for (const PeerId peer : chosen) {
      const Roster::Node& node = roster_.nodes().at(peer);
      job_state_.generation =
          std::max({job_state_.generation, node.last_generation.generation, node.hello.twin_generation});
    }
    generation_ = Generation(roster_.assign(chosen));
    phase_ = Phase::recording;
    has_changed_ = true;
  } else if (!gathering_.has_timed_out()) {
    tell_of_wait();
  } else {
    finish({.code = rendezvous_failure_code,
            .kind = has_begun_ ? Finish::Kind::too_few_nodes : Finish::Kind::timed_out,
            .reason = has_begun_ ? job_state_.reason : Reason(),
            .text = describe(roster_.status())});
  }
}

void Coordinator::pause() {
  // A successor first lets the other nodes find it, so that they hear the result.
  const bool has_gathered = phase_ == Phase::gathering && (!has_begun_ || gathering_.has_waited());
  if (!has_gathered && phase_ != Phase::recording) return;
  Finish result{pause_code, Finish::Kind::paused};
  if (job_state_.generation == unstated) {
    result.text = describe(roster_.status());
  } else {
    result.stage = is_regrouping_ ? Finish::Stage::regrouping : Finish::Stage::restarting;
    if (!teardown_.ending.evidence.empty() || !teardown_.ending.lost.empty()) result.reason = job_state_.reason;
  }
  finish(result);
}

JobState Coordinator::next_job_state() const {
  constexpr std::size_t sampled_node_limit = 32;
  JobState next = job_state_;
  ++next.generation;
  next.node_count = static_cast<int>(generation_.participations().size());
  next.regroupings += is_regrouping_ ? 1 : 0;
  // Failures on both sides of a regrouping are not in a row: the job may have come far in between.
  if (is_regrouping_) next.failures = {};
  next.sampled_nodes.clear();
  for (const auto& [peer, participation] : generation_.participations()) {
    if (next.sampled_nodes.size() == sampled_node_limit) break;
    next.sampled_nodes.push_back({roster_.contact(peer), participation.start.place.node_rank});
  }
  return next;
}

void Coordinator::record() {
  const auto own = roster_.nodes().find(local_peer);
  // Until then its inherited voter set is all that stands for the nodes that have yet to find it.
  const bool has_gathered = own != roster_.nodes().end() && (phase_ != Phase::gathering || gathering_.has_waited());
  if ((has_gathered || phase_ == Phase::finished) && std::exchange(has_changed_, false)) {
    JobState job_state = phase_ == Phase::recording ? next_job_state() : job_state_;
    const int others =
        static_cast<int>(roster_.nodes().size() - leavers_.size()) - (leavers_.contains(local_peer) ? 0 : 1);
    job_state.other_nodes = std::clamp(others, 0, context_.config.hello.bounds.max_nodes);
    // This machine may have had no known address when the generation started.
    for (SampledNode& sampled : job_state.sampled_nodes) {
      Contact& contact = sampled.contact;
      if (!contact.address.empty() || contact.host != context_.config.hello.host) continue;
      if (own != roster_.nodes().end()) contact.address = roster_.contact(local_peer).address;
      if (contact.address.empty()) contact.address = leadership_->cluster_state().leader.address;
    }
    // By age, so that the voter set changes only when it loses a member or has room.
    std::vector<Contact> candidates;
    for (const auto& [peer, node] : roster_.nodes()) {
      if (candidates.size() == voter_limit || !shares_cluster_state()) break;
      if (node.state != State::leaving) candidates.push_back(roster_.contact(peer));
    }
    leadership_->propose(job_state, std::move(candidates));
  }
  publish_cluster_state();
}

// A member takes a cluster state to mean that the job has begun.
bool Coordinator::shares_cluster_state() const { return leadership_ && has_begun_ && context_.is_elastic(); }

void Coordinator::publish_cluster_state() {
  if (!shares_cluster_state()) return;
  const Leadership::Audience audience = leadership_->take_audience();
  const ClusterState& cluster_state = leadership_->cluster_state();
  if (audience == Leadership::Audience::everyone) {
    for (const auto& [peer, node] : roster_.nodes())
      sessions_.send(peer, cluster_state_for(node.hello.id, cluster_state));
  } else if (audience == Leadership::Audience::voters) {
    for (const Contact& voter : cluster_state.voters) {
      if (const auto peer = sessions_.peer_named(voter.id)) sessions_.send(*peer, cluster_state);
    }
  }
}

void Coordinator::start_generation() {
  phase_ = Phase::running;
  started_at_ = context_.now;
  job_state_ = next_job_state();
  stale_workers_.end();
  finished_ = {};
  teardown_ = {.ending = {.restarts = job_state_.restarts}};

  const int store_port = context_.job_port != 0 ? context_.job_port : context_.config.endpoints.front().port;
  if (!job_state_.serves_store) context_.actions.emplace_back(LeavePortToRank0{});
  for (const auto& [peer, node] : roster_.nodes()) {
    if (!generation_.has(peer)) {
      if (node.state != State::leaving) sessions_.send(peer, Waiting{.what = Waiting::For::vacancy});
      continue;
    }
    Start start = generation_.participations().at(peer).start;
    start.generation = job_state_.generation;
    start.restarts = job_state_.restarts;
    start.max_restarts = job_state_.max_restarts;
    start.serves_store = job_state_.serves_store;
    start.store_port = store_port;
    start.reason = job_state_.reason;
    start.is_regrouping = is_regrouping_;
    start.repeats_pause_signal = pause_.was_signalled;
    roster_.note_generation(peer, {start.generation, start.place.node_rank, start.node_count});
    sessions_.send(peer, start);
  }
}

bool Coordinator::may_regroup() const {
  const auto& limit = context_.config.max_regroupings;
  return context_.is_elastic() && (!limit || job_state_.regroupings < *limit);
}

void Coordinator::consider_growth() {
  growth_at_ = context_.now < pause_.saving_end ? pause_.saving_end : never;
  if (growth_at_ != never) return;
  // Once a node's workers have ended, the job is about to end or to restart.
  if (!may_regroup() || generation_.is_ending()) return;
  // Nor may each spare of a full job go through all nodes.
  const Bounds& bounds = context_.config.hello.bounds;
  if (std::ssize(generation_.participations()) == bounds.max_nodes || generation_.world_size() == bounds.max_workers)
    return;
  std::vector<PeerId> chosen = roster_.choose();
  if (roster_.size_of(chosen).workers <= generation_.world_size()) return;
  std::erase_if(chosen, [&](PeerId peer) { return generation_.has(peer); });
  regroup({.kind = Reason::Kind::nodes_joined,
           .host = roster_.host(chosen[0]),
           .more_nodes = static_cast<int>(chosen.size()) - 1});
}

void Coordinator::regroup(const Reason& reason) {
  if (!teardown_.regroup_reason) teardown_.regroup_reason = reason;
  if (phase_ == Phase::running) stop(SIGTERM, false);
}

void Coordinator::stop(int signal, bool delivered) {
  phase_ = Phase::stopping;
  teardown_.began = std::min(teardown_.began, context_.now);
  teardown_.culprit_deadline = never;
  sessions_.broadcast(Stop{job_state_.generation, signal, delivered, teardown_.ending.interruption.has_value()});
}

void Coordinator::conclude() {
  if (generation_.lingers() && phase_ == Phase::stopping) return;
  teardown_.ending.evidence = generation_.evidence();
  teardown_.ending.had_pause_signal = pause_.was_signalled;
  Ruling ruling = context_.config.judge(teardown_.ending);
  // What workers left running outlives only a success.
  if (generation_.lingers() && ruling.finish.code != 0) return stop(SIGTERM, false);
  int finished_workers = 0;
  for (const Evidence& each : teardown_.ending.evidence) finished_workers += static_cast<int>(each.finished.size());
  const bool is_lost = !teardown_.ending.lost.empty();
  const bool is_cut_short = is_lost || (teardown_.regroup_reason && !teardown_.has_certain_failure &&
                                        finished_workers < generation_.world_size());
  const bool is_whole = std::ranges::all_of(generation_.participations(), [&](const auto& participation) {
    return roster_.nodes().contains(participation.first);
  });

  if (teardown_.ending.interruption) return finish(ruling.finish);
  is_regrouping_ = true;
  if (is_cut_short && may_regroup()) {
    job_state_.reason =
        is_lost ? lost(Reason::Kind::node_lost, teardown_.ending.lost[0].place.host, teardown_.ending.lost[0].how)
                : *teardown_.regroup_reason;
  } else if (ruling.could_not_start && job_state_.generation > 0 && may_regroup() && swap_out(ruling)) {
    job_state_.reason = {Reason::Kind::could_not_start, roster_.host(*generation_.node_of(*ruling.blamed_rank))};
  } else if (ruling.restart_reason && job_state_.restarts < job_state_.max_restarts &&
             (is_whole || context_.is_elastic()) && grant_restart(ruling)) {
    is_regrouping_ = false;
    ++job_state_.restarts;
    job_state_.reason = *ruling.restart_reason;
    job_state_.reason.is_node_replaced = swap_out(ruling);
  } else {
    return finish(ruling.finish);
  }
  if (is_lost || !is_cut_short || !is_regrouping_)
    context_.assign(Setback{job_state_.reason, ruling.finish.text, ruling.finish.code});
  pause_.is_final = pause_.is_final || (is_regrouping_ && ruling.is_pause);
  phase_ = Phase::gathering;
  generation_ = {};
  teardown_.culprit_deadline = growth_at_ = never;
  gathering_.restart();
  note_change();
}

void Coordinator::finish(const Finish& result) {
  phase_ = Phase::finished;
  teardown_.culprit_deadline = never;
  sessions_.broadcast(result);
  job_state_.has_succeeded = result.code == 0;
}

// The next job with this id may start once the entry says so. Workers that are still saving must be gone by then.
void Coordinator::close_entry() {
  if (job_state_.is_over || !(job_state_.has_succeeded || stale_workers_.is_empty() || sessions_.is_empty())) return;
  job_state_.is_over = has_changed_ = true;
  farewell_end_ = context_.now + call_timeout;
}

}  // namespace idistrun::membership
