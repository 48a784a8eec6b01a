// Raft's leader: each cluster state is acknowledged by a majority, and the voter set changes through a joint state that
// names both the old and the new one.
#include <algorithm>
#include <map>
#include <set>

#include "rendezvous/consensus/consensus.hpp"

namespace idistrun::membership {
namespace {

class RaftLeadership final : public Leadership {
 public:
  RaftLeadership(Context& context, LocalState& local, const ElectionResult& victory)
      : Leadership(context, local, victory),
        confirmed_(victory.confirmed),
        probation_end_(context.now + call_timeout),
        electors_awaited_until_(context.now + successor_wait + call_timeout) {
    for (const Contact& each : victory.cluster_state.voters) absent_electors_.insert(each.id);
    audience_ = Audience::everyone;
    // Nothing may change until a majority has the inherited state under this term.
    replicate(job_state_, voters_, cluster_state().old_voters);
    take_commit();
  }

  // The voter set is the largest odd number of candidates, since a fourth adds no safety to three.
  void propose(const JobState& job_state, std::vector<Contact> candidates) override {
    if (candidates.size() % 2 == 0 && !candidates.empty()) candidates.pop_back();
    Leadership::propose(job_state, std::move(candidates));
  }

  bool admits(const Hello& hello) override {
    if (hello.job != cluster_state().job) return false;
    if (hello.term > local_.term) lapse_ = {Disconnect::Kind::election_called};
    return hello.term <= local_.term;
  }

  void attend(const NodeId& id) override {
    departed_.erase(id);
    absent_electors_.erase(id);
  }

  void hear(const NodeId& id, const Message& message) override {
    if (!has_a_vote(cluster_state(), id)) return;
    if (const auto* ping = std::get_if<Ping>(&message)) echoed_[id] = context_.time_of(ping->echo);
    if (const auto* seen = std::get_if<Acknowledge>(&message)) {
      acknowledged_[id] = seen->index;
      take_commit();
    }
  }

  void depart(const NodeId& id) override {
    if (!has_a_vote(cluster_state(), id)) return;
    departed_.insert(id);
    if (!by_majority(cluster_state(), [&](const NodeId& each) { return !departed_.contains(each); })) {
      lapse_ = {Disconnect::Kind::quorum_lost};
    }
  }

  void tick() override {
    if (context_.now >= deadline()) lapse_ = {Disconnect::Kind::cut_off};
  }

  Time deadline() const override { return lapse_ ? never : std::min(context_.lease_end(confirmed()), probation_end_); }

  // One that won an earlier round takes a while to give up its office. It then asks the old voter set for the way.
  bool awaits_voter() const override {
    return context_.now < electors_awaited_until_ &&
           std::ranges::any_of(absent_electors_, [&](const NodeId& id) { return !context_.is_gone(id); });
  }

 private:
  bool is_committed() const override {
    return by_majority(cluster_state(), [&](const NodeId& id) {
      const auto found = acknowledged_.find(id);
      return id == context_.id() || (found != acknowledged_.end() && found->second == cluster_state().index);
    });
  }

  Time confirmed() const override {
    const Time echoed = by_majority(cluster_state(), [&](const NodeId& id) {
      const auto found = echoed_.find(id);
      return id == context_.id() ? context_.now : found == echoed_.end() ? confirmed_ : found->second;
    });
    return std::max(confirmed_, echoed);
  }

  void step() override {
    const std::vector<Contact> sitting = cluster_state().voters;
    const auto sits = [&](const Contact& each) { return is_among(sitting, each.id); };
    if (!cluster_state().old_voters.empty()) return replicate(cluster_state().job_state, sitting, {});
    const bool keeps_voters = voters_.size() == sitting.size() && std::ranges::all_of(voters_, sits);
    replicate(job_state_, voters_, keeps_voters ? std::vector<Contact>() : sitting);
  }

  void take_commit() {
    if (is_committed()) probation_end_ = never;
    advance();
  }

  void replicate(const JobState& job_state, std::vector<Contact> voters, std::vector<Contact> old_voters) {
    if (cluster_state().index > 0 && !cluster_state().voters.empty()) confirmed_ = confirmed();
    audience_ = std::max(audience_, Audience::voters);
    issue(job_state, std::move(voters), std::move(old_voters));
    const auto has_no_vote = [&](const NodeId& id) { return !has_a_vote(cluster_state(), id); };
    std::erase_if(acknowledged_, [&](const auto& entry) { return has_no_vote(entry.first); });
    std::erase_if(echoed_, [&](const auto& entry) { return has_no_vote(entry.first); });
    std::erase_if(departed_, has_no_vote);
  }

  Time confirmed_;
  Time probation_end_;  // for a winner whose voters have gone over to a later one
  std::map<NodeId, int> acknowledged_;
  std::map<NodeId, Time> echoed_;
  std::set<NodeId> departed_;
  std::set<NodeId> absent_electors_;  // of the voter set that it has inherited
  Time electors_awaited_until_;
};

class RaftConsensus final : public Consensus {
 public:
  using Consensus::Consensus;

  std::unique_ptr<Election> elect(std::optional<JobState> /*job_state*/, Time /*lease_start*/) override {
    return cluster_state() ? elect_by_raft(context_, local_) : nullptr;
  }
  std::unique_ptr<Leadership> lead(const ElectionResult& victory) override {
    return std::make_unique<RaftLeadership>(context_, local_, victory);
  }
  bool meets_at_endpoints() const override { return true; }
  bool is_voter() const override { return cluster_state() && has_a_vote(*cluster_state(), context_.id()); }
  bool is_outdated(int term) const override { return cluster_state() && term < local_.term; }
  Duration succession_time() const override { return 2 * call_timeout; }
};

}  // namespace

std::unique_ptr<Consensus> raft_consensus(Context& context) { return std::make_unique<RaftConsensus>(context); }

}  // namespace idistrun::membership
