// The coordinator rewrites the registry's entry at each beat. Whoever finds it vacant, unchanged for a whole lease, or
// held by an agent that is gone, may replace it.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "rendezvous/consensus/election.hpp"
#include "rendezvous/protocol/quorum.hpp"

namespace idistrun::membership {
namespace {

constexpr Duration shortest_poll_gap{50};

class RegistryElection : public Election {
 public:
  RegistryElection(Context& context, std::optional<Standing> standing)
      : Election(context), standing_(std::move(standing)), next_poll_(context.now) {
    status = "asking the registry for the coordinator";
  }

  bool take(const Event& event) override {
    const auto* answer = std::get_if<Exchanged>(&event);
    if (answer) on(*answer);
    return answer != nullptr;
  }

  void tick() override {
    if (context_.is_exchanging || context_.now < next_poll_) return;
    asked_ = context_.now;
    claim_ = is_open() ? std::optional(claim()) : std::nullopt;
    context_.exchange(seen_ ? seen_->version : 0, claim_);
  }

  Time deadline() const override { return context_.is_exchanging ? never : next_poll_; }

  void note_refusal(const NodeId& id) override { refused_by_ = id; }

 private:
  bool is_vacant() const { return !seen_->charter || seen_->charter->standing.is_over; }

  bool is_open() const {
    if (!seen_ || dead_end) return false;
    if (is_vacant()) return true;
    const Charter& entry = *seen_->charter;
    const NodeId& holder = entry.holder.id;
    if (holder == context_.id() || read_ >= context_.patience_end(changed_)) return true;
    const bool is_gone = context_.is_gone(holder);
    if (!context_.is_elastic()) return is_gone || refused_by_ == holder;
    // The council goes first, since it has watched every node, and so knows which others are gone too.
    if (is_gone && (entry.standing.node_count == 0 || sits_on(entry.council, context_.id()))) return true;
    // A newcomer has watched nobody. But a holder that only seems to refuse, through a firewall, goes on writing.
    return (is_gone || (!standing_ && refused_by_ == holder)) && read_ >= changed_ + context_.timing.doubt();
  }

  Charter claim() const {
    const Hello& own = context_.config.hello;
    Charter charter{.job = standing_ && context_.charter ? context_.charter->job : own.id};
    if (!is_vacant()) {
      charter = *seen_->charter;
    } else if (standing_) {
      charter.standing = *standing_;
    }
    // So that a successor's announcement names the coordinator that was lost.
    if (!is_vacant() && charter.standing.node_count > 0) charter.standing.reason = loss_of(charter.holder);
    charter.epoch = std::max(charter.epoch, context_.epoch) + 1;
    charter.holder = {own.id, own.host, seen_->own_addresses, own.door};
    return charter;
  }

  void on(const Exchanged& event) {
    if (!asked_) return;
    const Time asked = *std::exchange(asked_, std::nullopt);
    next_poll_ = context_.now + gap_ / 2 + context_.jitter(gap_);
    gap_ = std::min<Duration>(2 * gap_, std::max(context_.timing.beat(), 4 * shortest_poll_gap));
    if (!event.error.empty()) {
      status = event.error;
      return;
    }
    if (event.replaced && claim_) {
      context_.epoch = claim_->epoch;
      won = {*claim_, asked, changed_ + context_.timing.vacated(), event.version, seen_->own_addresses, !standing_};
      return;
    }
    if (!seen_ || seen_->version != event.version) changed_ = context_.now;
    read_ = asked;
    seen_ = event;
    const auto& charter = event.charter;
    // After so long, the entry may have said that the job is over, and expired.
    const bool is_long_ago =
        context_.now > context_.lease_start + context_.config.join_timeout + context_.timing.vacated();
    if (standing_ && (charter ? charter->standing.is_over || (context_.charter && charter->job != context_.charter->job)
                              : is_long_ago)) {
      dead_end = "the job has ended without this node";
      if (charter && charter->standing.has_succeeded && context_.charter && charter->job == context_.charter->job) {
        context_.succeeded = charter->standing.generation;
      }
    } else if (is_open()) {
      next_poll_ = context_.now;
    } else {
      lead = charter->holder;
      status = fmt::format("the registry names {} as the coordinator, which does not answer at {}, port {}", lead->host,
                           lead->address.empty() ? "localhost" : lead->address, lead->port);
      if (!standing_) context_.charter = charter;
    }
  }

  std::optional<Standing> standing_;
  std::optional<Exchanged> seen_;
  std::optional<Charter> claim_;
  std::optional<Time> asked_;
  std::optional<NodeId> refused_by_;
  Time changed_;
  Time read_;
  Time next_poll_;
  Duration gap_ = shortest_poll_gap;
};

}  // namespace

std::unique_ptr<Election> elect_by_registry(Context& context, std::optional<Standing> standing) {
  return std::make_unique<RegistryElection>(context, std::move(standing));
}

}  // namespace idistrun::membership
