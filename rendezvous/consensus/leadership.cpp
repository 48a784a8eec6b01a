#include "rendezvous/consensus/leadership.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "rendezvous/protocol/quorum.hpp"

namespace idistrun::membership {

Leadership::Leadership(Context& context, const ElectionResult& victory)
    : context_(context),
      job_state_(victory.cluster_state.job_state),
      voters_(victory.cluster_state.voters),
      audience_(by_registry() ? Audience::nobody : Audience::everyone),
      confirmed_(victory.confirmed),
      probation_end_(by_registry() ? never : context.now + call_timeout),
      version_(victory.version),
      next_write_(context.now) {
  const Hello& own = context_.config.hello;
  ClusterState& first = context_.cluster_state.emplace(victory.cluster_state);
  first.term = context_.term;
  first.holder = {own.id, own.host, victory.own_addresses, own.peer_port};
  if (first.job.empty())
    first.job = fmt::format("{:016}-{}", (context_.config.time_of_day + context_.stamp()).count(), own.id);
  if (voters_.empty()) voters_ = {first.holder};
  // Nothing may change until a majority has the inherited state under this term.
  issue(job_state_, voters_, first.former);
  advance();
}

void Leadership::issue(const JobState& job_state, std::vector<Contact> voters, std::vector<Contact> former) {
  if (context_.cluster_state->index > 0 && !context_.cluster_state->voters.empty()) confirmed_ = confirmed();
  ClusterState& next = *context_.cluster_state;
  const bool keeps_voters = voters == next.voters && former.empty() && next.former.empty();
  if (!keeps_voters) audience_ = Audience::everyone;
  if (!by_registry()) audience_ = std::max(audience_, Audience::voters);
  ++next.index;
  next.job_state = job_state;
  next.voters = std::move(voters);
  next.former = std::move(former);
  context_.back_cluster_state();
  next_write_ = context_.now;
  const auto is_idle = [&](const auto& entry) { return !has_a_vote(next, entry.first); };
  std::erase_if(acknowledged_, is_idle);
  std::erase_if(echoed_, is_idle);
  std::erase_if(departed_, [&](const NodeId& id) { return !has_a_vote(next, id); });
}

void Leadership::propose(const JobState& job_state, std::vector<Contact> candidates) {
  job_state_ = job_state;
  if (!by_registry() && candidates.size() % 2 == 0 && !candidates.empty()) candidates.pop_back();
  if (!candidates.empty()) voters_ = std::move(candidates);
  advance();
}

void Leadership::advance() {
  if (is_committed()) probation_end_ = never;
  while (is_committed() && !is_settled()) {
    const std::vector<Contact> sitting = cluster_state().voters;
    const auto sits = [&](const Contact& each) { return sits_on(sitting, each.id); };
    if (!cluster_state().former.empty()) {
      issue(cluster_state().job_state, sitting, {});
    } else if (by_registry() || (voters_.size() == sitting.size() && std::ranges::all_of(voters_, sits))) {
      issue(job_state_, voters_, {});
    } else {
      issue(job_state_, voters_, sitting);
    }
  }
}

bool Leadership::is_committed() const {
  if (by_registry()) return recorded_index_ == cluster_state().index;
  return by_majority(cluster_state(), [&](const NodeId& id) {
    const auto found = acknowledged_.find(id);
    return id == context_.id() || (found != acknowledged_.end() && found->second == cluster_state().index);
  });
}

bool Leadership::is_settled() const {
  return cluster_state().former.empty() && cluster_state().job_state == job_state_ &&
         cluster_state().voters == voters_ && is_committed();
}

void Leadership::acknowledge(const NodeId& id, int index) {
  if (!has_a_vote(cluster_state(), id)) return;
  acknowledged_[id] = index;
  advance();
}

void Leadership::echo(const NodeId& id, ClockReading stamp) {
  if (has_a_vote(cluster_state(), id)) echoed_[id] = context_.time_of(stamp);
}

void Leadership::depart(const NodeId& id) {
  if (by_registry() || !has_a_vote(cluster_state(), id)) return;
  departed_.insert(id);
  if (!by_majority(cluster_state(), [&](const NodeId& each) { return !departed_.contains(each); })) {
    lapse("it has lost most of its council");
  }
}

Time Leadership::confirmed() const {
  if (by_registry()) return confirmed_;
  return std::max(confirmed_, by_majority(cluster_state(), [&](const NodeId& id) {
                    const auto found = echoed_.find(id);
                    return id == context_.id() ? context_.now : found == echoed_.end() ? confirmed_ : found->second;
                  }));
}

Duration Leadership::age() const { return context_.since(confirmed()); }

void Leadership::on(const Exchanged& event) {
  if (!writing_since_) return;
  const Time sent = *std::exchange(writing_since_, std::nullopt);
  if (!event.error.empty()) {
    if (std::exchange(registry_error_, event.error).empty()) context_.warn(event.error);
    next_write_ = context_.now + context_.timing.beat();
    return;
  }
  registry_error_.clear();
  if (!event.cluster_state || event.cluster_state->holder.id != context_.id() ||
      event.cluster_state->term != cluster_state().term) {
    next_write_ = never;
    return lapse("the registry no longer names it");
  }
  // If not replaced, a write that seemed to have failed has landed after all.
  version_ = event.version;
  recorded_index_ = event.cluster_state->index;
  if (event.replaced) confirmed_ = sent;
  if (!event.replaced) next_write_ = context_.now;
  advance();
}

void Leadership::tick() {
  if (by_registry() && !context_.is_exchanging && context_.now >= next_write_) {
    writing_since_ = context_.now;
    next_write_ = context_.now + context_.timing.beat();
    context_.exchange(version_, cluster_state());
  }
  if (!lapse_ && context_.now >= end()) {
    lapse(by_registry() ? "it cannot reach the registry" : "it is cut off from the other nodes");
  }
}

Time Leadership::end() const { return std::min(context_.lease_end(confirmed()), probation_end_); }

Time Leadership::deadline() const {
  const Time last = lapse_ ? never : end();
  return by_registry() && !context_.is_exchanging ? std::min(last, next_write_) : last;
}

}  // namespace idistrun::membership
