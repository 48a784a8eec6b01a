// The coordinator rewrites the registry's entry at each beat. Whoever finds it vacant, unchanged for a whole lease, or
// held by an agent that is gone, may replace it.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "rendezvous/consensus/election.hpp"

namespace idistrun::membership {
namespace {

constexpr Duration shortest_poll_gap{50};

class RegistryElection : public Election {
 public:
  RegistryElection(Context& context, LocalState& local, std::optional<JobState> job_state, Time lease_start)
      : Election(context, local), job_state_(std::move(job_state)), lease_start_(lease_start), next_poll_(context.now) {
    status = "asking the registry for the coordinator";
  }

  bool take(const Event& event) override {
    const auto* answer = std::get_if<Exchanged>(&event);
    if (answer) on(*answer);
    return answer != nullptr;
  }

  void tick() override {
    if (local_.is_exchanging || context_.now < next_poll_) return;
    asked_ = context_.now;
    claim_ = is_open() ? std::optional(claim()) : std::nullopt;
    local_.is_exchanging = true;
    context_.actions.emplace_back(Exchange{seen_ ? seen_->version : 0, claim_});
  }

  Time deadline() const override { return local_.is_exchanging ? never : next_poll_; }

  void note_refusal(const NodeId& id) override { refused_by_ = id; }

 private:
  bool is_vacant() const { return !seen_->cluster_state || seen_->cluster_state->job_state.is_over; }

  bool is_open() const {
    if (!seen_ || dead_end) return false;
    if (is_vacant()) return true;
    const ClusterState& entry = *seen_->cluster_state;
    const NodeId& holder = entry.leader.id;
    if (holder == context_.id() || read_ >= context_.lease_end(changed_)) return true;
    const bool is_gone = context_.is_gone(holder);
    if (!context_.is_elastic()) return is_gone || refused_by_ == holder;
    // The voter set goes first, since it has watched every node, and so knows which others are gone too.
    if (is_gone && (entry.job_state.node_count == 0 || is_among(entry.voters, context_.id()))) return true;
    // A newcomer has watched nobody. But a holder that only seems to refuse, through a firewall, goes on writing.
    return (is_gone || (!job_state_ && refused_by_ == holder)) && read_ >= changed_ + context_.timing.doubt();
  }

  ClusterState claim() const {
    ClusterState cluster_state{.job = job_state_ && local_.cluster_state ? local_.cluster_state->job : context_.id()};
    if (!is_vacant()) {
      cluster_state = *seen_->cluster_state;
    } else if (job_state_) {
      cluster_state.job_state = *job_state_;
    }
    // So that a successor's announcement names the coordinator that was lost.
    if (!is_vacant() && cluster_state.job_state.node_count > 0)
      cluster_state.job_state.reason = {Reason::Kind::coordinator_replaced, cluster_state.leader.host};
    cluster_state.term = std::max(cluster_state.term, local_.term) + 1;
    cluster_state.leader = context_.own_contact(seen_->own_addresses);
    return cluster_state;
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
      local_.term = claim_->term;
      won = {*claim_, asked, changed_ + context_.timing.vacated(), event.version, seen_->own_addresses, !job_state_};
      won->is_founder = claim_->job_state.generation == unstated;
      return;
    }
    if (!seen_ || seen_->version != event.version) changed_ = context_.now;
    read_ = asked;
    seen_ = event;
    const auto& cluster_state = event.cluster_state;
    // After so long, the entry may have said that the job is over, and expired.
    const bool is_long_ago = context_.now > lease_start_ + context_.config.join_timeout + context_.timing.vacated();
    if (job_state_ && (cluster_state ? cluster_state->job_state.is_over ||
                                           (local_.cluster_state && cluster_state->job != local_.cluster_state->job)
                                     : is_long_ago)) {
      dead_end = "the job has ended without this node";
      if (cluster_state && cluster_state->job_state.has_succeeded && local_.cluster_state &&
          cluster_state->job == local_.cluster_state->job) {
        local_.succeeded = cluster_state->job_state.generation;
      }
    } else if (is_open()) {
      next_poll_ = context_.now;
    } else {
      lead = cluster_state->leader;
      status = fmt::format("the registry names {} as the coordinator, which does not answer at {}, port {}", lead->host,
                           lead->address.empty() ? "localhost" : lead->address, lead->port);
      if (!job_state_) local_.cluster_state = cluster_state;
    }
  }

  std::optional<JobState> job_state_;
  Time lease_start_;
  std::optional<Exchanged> seen_;
  std::optional<ClusterState> claim_;
  std::optional<Time> asked_;
  std::optional<NodeId> refused_by_;
  Time changed_;
  Time read_;
  Time next_poll_;
  Duration gap_ = shortest_poll_gap;
};

}  // namespace

std::unique_ptr<Election> elect_by_registry(Context& context, LocalState& local, std::optional<JobState> job_state,
                                            Time lease_start) {
  return std::make_unique<RegistryElection>(context, local, std::move(job_state), lease_start);
}

}  // namespace idistrun::membership
