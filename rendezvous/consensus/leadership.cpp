#include "rendezvous/consensus/leadership.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "rendezvous/protocol/quorum.hpp"

namespace idistrun::membership {

Mandate::Mandate(Context& context, const Accession& accession)
    : context_(context),
      standing_(accession.charter.standing),
      council_(accession.charter.council),
      audience_(by_registry() ? Audience::nobody : Audience::everyone),
      confirmed_(accession.confirmed),
      probation_end_(by_registry() ? never : context.now + call_patience),
      version_(accession.version),
      next_write_(context.now) {
  const Hello& own = context_.config.hello;
  Charter& first = context_.charter.emplace(accession.charter);
  first.epoch = context_.epoch;
  first.holder = {own.id, own.host, accession.own_addresses, own.door};
  if (first.job.empty())
    first.job = fmt::format("{:016}-{}", (context_.config.time_of_day + context_.stamp()).count(), own.id);
  if (council_.empty()) council_ = {first.holder};
  // Nothing may change until a majority has the inherited state under this epoch.
  issue(standing_, council_, first.former);
  advance();
}

void Mandate::issue(const Standing& standing, std::vector<Contact> council, std::vector<Contact> former) {
  if (context_.charter->index > 0 && !context_.charter->council.empty()) confirmed_ = confirmed();
  Charter& next = *context_.charter;
  const bool keeps_council = council == next.council && former.empty() && next.former.empty();
  if (!keeps_council) audience_ = Audience::everyone;
  if (!by_registry()) audience_ = std::max(audience_, Audience::council);
  ++next.index;
  next.standing = standing;
  next.council = std::move(council);
  next.former = std::move(former);
  context_.back_charter();
  next_write_ = context_.now;
  const auto is_idle = [&](const auto& entry) { return !has_a_vote(next, entry.first); };
  std::erase_if(acknowledged_, is_idle);
  std::erase_if(echoed_, is_idle);
  std::erase_if(departed_, [&](const NodeId& id) { return !has_a_vote(next, id); });
}

void Mandate::propose(const Standing& standing, std::vector<Contact> candidates) {
  standing_ = standing;
  if (!by_registry() && candidates.size() % 2 == 0 && !candidates.empty()) candidates.pop_back();
  if (!candidates.empty()) council_ = std::move(candidates);
  advance();
}

void Mandate::advance() {
  if (is_committed()) probation_end_ = never;
  while (is_committed() && !is_settled()) {
    const std::vector<Contact> sitting = charter().council;
    const auto sits = [&](const Contact& each) { return sits_on(sitting, each.id); };
    if (!charter().former.empty()) {
      issue(charter().standing, sitting, {});
    } else if (by_registry() || (council_.size() == sitting.size() && std::ranges::all_of(council_, sits))) {
      issue(standing_, council_, {});
    } else {
      issue(standing_, council_, sitting);
    }
  }
}

bool Mandate::is_committed() const {
  if (by_registry()) return recorded_index_ == charter().index;
  return by_majority(charter(), [&](const NodeId& id) {
    const auto found = acknowledged_.find(id);
    return id == context_.id() || (found != acknowledged_.end() && found->second == charter().index);
  });
}

bool Mandate::is_settled() const {
  return charter().former.empty() && charter().standing == standing_ && charter().council == council_ && is_committed();
}

void Mandate::acknowledge(const NodeId& id, int index) {
  if (!has_a_vote(charter(), id)) return;
  acknowledged_[id] = index;
  advance();
}

void Mandate::echo(const NodeId& id, Stamp stamp) {
  if (has_a_vote(charter(), id)) echoed_[id] = context_.time_of(stamp);
}

void Mandate::depart(const NodeId& id) {
  if (by_registry() || !has_a_vote(charter(), id)) return;
  departed_.insert(id);
  if (!by_majority(charter(), [&](const NodeId& each) { return !departed_.contains(each); })) {
    lapse("it has lost most of its council");
  }
}

Time Mandate::confirmed() const {
  if (by_registry()) return confirmed_;
  return std::max(confirmed_, by_majority(charter(), [&](const NodeId& id) {
                    const auto found = echoed_.find(id);
                    return id == context_.id() ? context_.now : found == echoed_.end() ? confirmed_ : found->second;
                  }));
}

Duration Mandate::age() const { return context_.since(confirmed()); }

void Mandate::on(const Exchanged& event) {
  if (!writing_since_) return;
  const Time sent = *std::exchange(writing_since_, std::nullopt);
  if (!event.error.empty()) {
    if (std::exchange(registry_error_, event.error).empty()) context_.warn(event.error);
    next_write_ = context_.now + context_.timing.beat();
    return;
  }
  registry_error_.clear();
  if (!event.charter || event.charter->holder.id != context_.id() || event.charter->epoch != charter().epoch) {
    next_write_ = never;
    return lapse("the registry no longer names it");
  }
  // If not replaced, a write that seemed to have failed has landed after all.
  version_ = event.version;
  recorded_index_ = event.charter->index;
  if (event.replaced) confirmed_ = sent;
  if (!event.replaced) next_write_ = context_.now;
  advance();
}

void Mandate::tick() {
  if (by_registry() && !context_.is_exchanging && context_.now >= next_write_) {
    writing_since_ = context_.now;
    next_write_ = context_.now + context_.timing.beat();
    context_.exchange(version_, charter());
  }
  if (!lapse_ && context_.now >= end()) {
    lapse(by_registry() ? "it cannot reach the registry" : "it is cut off from the other nodes");
  }
}

Time Mandate::end() const { return std::min(context_.patience_end(confirmed()), probation_end_); }

Time Mandate::deadline() const {
  const Time last = lapse_ ? never : end();
  return by_registry() && !context_.is_exchanging ? std::min(last, next_write_) : last;
}

}  // namespace idistrun::membership
