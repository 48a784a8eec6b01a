// Raft's election, with a pre-vote so that a node which was cut off does not unseat a coordinator on its return.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "rendezvous/consensus/election.hpp"

namespace idistrun::membership {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_round_gap = 50ms;
constexpr Duration longest_round_gap = 1s;
// The rest of the voter set, or an endpoint, may yet know of a coordinator with a newer one.
constexpr Duration last_hope = 2s;
// Against duels: how long a candidate that got our vote is left to take office, and one with a lower id to ask for it.
constexpr Duration winner_time = 1s;
constexpr Duration rival_time = 300ms;

class RaftElection : public Election {
 public:
  RaftElection(Context& context, LocalState& local)
      : Election(context, local), next_round_(context.now + context.jitter(gap_)) {
    for (const auto* voters : {&cluster_state().voters, &cluster_state().old_voters}) {
      for (const Contact& each : *voters) {
        const auto is_listed = [&](const Contact& other) { return other.id == each.id; };
        if (each.id != context.id() && std::ranges::none_of(contacts_, is_listed)) contacts_.push_back(each);
      }
    }
    std::vector<std::string> hosts;
    for (const Contact& each : cluster_state().voters) hosts.push_back(each.host);
    voter_names_ = fmt::format("{}", fmt::join(hosts, ", "));
    status = fmt::format("the job has no coordinator, and needs most of its voters ({}) to elect one", voter_names_);
    // Where rank 0 serves the store, the endpoints are not launchers.
    if (cluster_state().job_state.serves_store) {
      contacts_.insert(contacts_.end(), context.config.endpoints.begin(), context.config.endpoints.end());
    }
  }

  ~RaftElection() override {
    for (const auto& [connection, _] : std::exchange(inquiries_, {})) context_.hang_up(connection);
  }

  bool take(const Event& event) override {
    return std::visit(
        [this](const auto& each) {
          if constexpr (requires { this->on(each, Inquiry()); }) {
            const auto inquiry = inquiries_.find(each.connection);
            if (inquiry == inquiries_.end()) return false;
            on(each, Inquiry(inquiry->second));
            return true;
          }
          return false;
        },
        event);
  }

  void tick() override {
    if (!by_majority(cluster_state(), [&](const NodeId& id) { return !context_.is_gone(id); })) {
      hope_end_ = std::min(hope_end_, context_.now + last_hope);
    }
    if (context_.now >= hope_end_) {
      dead_end = fmt::format("most of the job's voters ({}) are gone, so no node can take over", voter_names_);
    }
    if (context_.now >= next_round_) begin_round(false);
  }

  Time deadline() const override { return std::min(next_round_, hope_end_); }

  std::optional<VoteResponse> vote(const VoteRequest& request) override {
    const Time now = context_.now;
    const bool is_informed = std::pair(request.state_term, request.state_index) >= local_.backed;
    const bool is_free = !request.is_pre_vote ? request.term > local_.term : now >= bound_until_ && !is_candidate_;
    VoteResponse response{context_.id(), local_.term, is_informed && is_free,
                          std::chrono::floor<Duration>(now - local_.heard)};
    if (response.granted && !request.is_pre_vote) {
      local_.term = request.term;
      local_.heard = now;
      yield_until_ = bound_until_ = now + winner_time;
      is_candidate_ = false;
      gap_ = first_round_gap;
      next_round_ = now + gap_;
    } else if (response.granted && request.candidate < context_.id()) {
      yield_until_ = std::max(yield_until_, now + rival_time);
    }
    return response;
  }

 private:
  struct Inquiry {
    std::size_t contact = 0;
    Time began;
    int round = 0;  // in which the vote request was sent
  };

  const ClusterState& cluster_state() const { return *local_.cluster_state; }

  void begin_round(bool as_candidate) {
    ++round_;
    is_candidate_ = as_candidate;
    // A slow network must not see every round cut short by the next.
    next_round_ = context_.now + (as_candidate ? std::min<Duration>(call_timeout, context_.timing.doubt())
                                               : gap_ + context_.jitter(gap_));
    gap_ = std::min(2 * gap_, longest_round_gap);
    if (as_candidate) {
      campaign_term_ = local_.term = std::max(local_.term, highest_term_) + 1;
      asked_ = context_.now;
      last_heard_ = std::exchange(local_.heard, context_.now);
    }
    votes_ = {context_.id()};
    denials_.clear();

    std::set<std::size_t> busy;
    for (auto next = inquiries_.begin(); next != inquiries_.end();) {
      const auto [connection, inquiry] = *next++;
      const bool is_stale = context_.now > inquiry.began + 2 * call_timeout || (as_candidate && inquiry.round != 0);
      is_stale ? finish(connection) : void(busy.insert(inquiry.contact));
    }
    for (std::size_t index = 0; index < contacts_.size(); ++index) {
      const Contact& contact = contacts_[index];
      if (busy.contains(index) || context_.is_gone(contact.id) || (as_candidate && contact.id.empty())) continue;
      inquiries_[context_.call(contact)] = {index, context_.now};
    }
    tally();
  }

  void on(const Answered& event, const Inquiry& /*inquiry*/) {
    inquiries_.at(event.connection).round = round_;
    context_.send(event.connection, VoteRequest{cluster_state().job, context_.id(), campaign_term_,
                                                cluster_state().term, cluster_state().index, !is_candidate_});
  }

  void on(const Unanswered& event, const Inquiry& inquiry) {
    inquiries_.erase(event.connection);
    denials_.insert(contacts_[inquiry.contact].id);
    tally();
  }

  void on(const Closed& event, const Inquiry& inquiry) { on(Unanswered{event.connection}, inquiry); }

  void on(const Received& event, const Inquiry& inquiry) {
    finish(event.connection);
    if (const auto* redirect = std::get_if<Redirect>(&event.message)) {
      Contact contact = redirect->coordinator;
      if (contact.address.empty()) contact.address = event.route.address;
      if (contact.id != context_.id() && !context_.is_gone(contact.id)) lead = contact;
    }
    const auto* response = std::get_if<VoteResponse>(&event.message);
    if (response) highest_term_ = std::max(highest_term_, response->term);
    if (is_candidate_ && inquiry.round != round_) return;
    if (response && response->granted) {
      votes_.insert(response->voter);
      if (is_candidate_) last_heard_ = std::max(last_heard_, context_.now - response->quiet);
    } else {
      denials_.insert(contacts_[inquiry.contact].id);
    }
    tally();
  }

  void tally() {
    if (!has_a_vote(cluster_state(), context_.id())) return;
    const auto is_possible = [&](const NodeId& id) {
      return votes_.contains(id) || (!context_.is_gone(id) && !denials_.contains(id));
    };
    if (is_candidate_ && !by_majority(cluster_state(), is_possible)) {
      is_candidate_ = false;
      votes_ = {context_.id()};
      next_round_ = context_.now + context_.jitter(gap_);
    } else if (by_majority(cluster_state(), [&](const NodeId& id) { return votes_.contains(id); })) {
      if (!is_candidate_) return context_.now >= yield_until_ ? begin_round(true) : void();
      won = {cluster_state(), asked_, last_heard_ + context_.timing.vacated()};
      if (cluster_state().job_state.node_count > 0)
        won->cluster_state.job_state.reason = {Reason::Kind::coordinator_replaced, cluster_state().leader.host};
    }
  }

  void finish(ConnectionId connection) {
    inquiries_.erase(connection);
    context_.hang_up(connection);
  }

  std::vector<Contact> contacts_;
  std::string voter_names_;
  std::map<ConnectionId, Inquiry> inquiries_;
  int round_ = 0;
  bool is_candidate_ = false;  // past the pre-vote
  int campaign_term_ = 0;
  int highest_term_ = 0;
  std::set<NodeId> votes_;
  std::set<NodeId> denials_;
  Time asked_;
  Time last_heard_;
  Duration gap_ = first_round_gap;
  Time next_round_;
  Time yield_until_;
  Time bound_until_;
  Time hope_end_ = never;
};

}  // namespace

std::unique_ptr<Election> elect_by_raft(Context& context, LocalState& local) {
  return std::make_unique<RaftElection>(context, local);
}

}  // namespace idistrun::membership
