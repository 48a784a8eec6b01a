// Raft's election, with a trial round so that a node which was cut off does not unseat a coordinator on its return.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "rendezvous/consensus/election.hpp"
#include "rendezvous/protocol/quorum.hpp"

namespace idistrun::membership {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_round_gap = 50ms;
constexpr Duration longest_round_gap = 1s;
// The rest of the council, or an endpoint, may yet know of a coordinator with a newer one.
constexpr Duration last_hope = 2s;
// Against duels: how long a candidate that got our vote is left to take office, and one with a lower id to ask for it.
constexpr Duration winner_time = 1s;
constexpr Duration rival_time = 300ms;

class CouncilElection : public Election {
 public:
  explicit CouncilElection(Context& context) : Election(context), next_round_(context.now + context.jitter(gap_)) {
    for (const auto* council : {&charter().council, &charter().former}) {
      for (const Contact& each : *council) {
        const auto is_listed = [&](const Contact& other) { return other.id == each.id; };
        if (each.id != context.id() && std::ranges::none_of(contacts_, is_listed)) contacts_.push_back(each);
      }
    }
    std::vector<std::string> hosts;
    for (const Contact& each : charter().council) hosts.push_back(each.host);
    council_names_ = fmt::format("{}", fmt::join(hosts, ", "));
    status = fmt::format("the job has no coordinator, and needs most of its council ({}) to elect one", council_names_);
    // Where rank 0 serves the store, the endpoints are not launchers.
    if (charter().standing.serves_store) {
      contacts_.insert(contacts_.end(), context.config.endpoints.begin(), context.config.endpoints.end());
    }
  }

  bool take(const Event& event) override {
    return std::visit(
        [this](const auto& each) {
          if constexpr (requires { this->on(each, Errand()); }) {
            const auto errand = errands_.find(each.line);
            if (errand == errands_.end()) return false;
            on(each, Errand(errand->second));
            return true;
          }
          return false;
        },
        event);
  }

  void tick() override {
    if (!by_majority(charter(), [&](const NodeId& id) { return !context_.is_gone(id); })) {
      hope_end_ = std::min(hope_end_, context_.now + last_hope);
    }
    if (context_.now >= hope_end_) {
      dead_end = fmt::format("most of the job's council ({}) is gone, so no node can take over", council_names_);
    }
    if (context_.now >= next_round_) begin_round(false);
  }

  Time deadline() const override { return std::min(next_round_, hope_end_); }

  std::optional<Ballot> vote(const Canvass& canvass) override {
    const Time now = context_.now;
    const bool is_informed = std::pair(canvass.charter_epoch, canvass.charter_index) >= context_.backed;
    const bool is_free = canvass.binding ? canvass.epoch > context_.epoch : now >= bound_until_ && !binding_;
    Ballot ballot{context_.id(), context_.epoch, is_informed && is_free,
                  std::chrono::floor<Duration>(now - context_.heard)};
    if (ballot.granted && canvass.binding) {
      context_.epoch = canvass.epoch;
      context_.heard = now;
      yield_until_ = bound_until_ = now + winner_time;
      binding_ = false;
      gap_ = first_round_gap;
      next_round_ = now + gap_;
    } else if (ballot.granted && canvass.candidate < context_.id()) {
      yield_until_ = std::max(yield_until_, now + rival_time);
    }
    return ballot;
  }

  void end() override {
    for (const auto& [line, _] : std::exchange(errands_, {})) context_.hang_up(line);
  }

 private:
  struct Errand {
    std::size_t contact = 0;
    Time began;
    int round = 0;  // in which the canvass was sent
  };

  const Charter& charter() const { return *context_.charter; }

  void begin_round(bool binding) {
    ++round_;
    binding_ = binding;
    // A slow network must not see every round cut short by the next.
    next_round_ = context_.now +
                  (binding ? std::min<Duration>(call_patience, context_.timing.doubt()) : gap_ + context_.jitter(gap_));
    gap_ = std::min(2 * gap_, longest_round_gap);
    if (binding) {
      campaign_epoch_ = context_.epoch = std::max(context_.epoch, highest_epoch_) + 1;
      asked_ = context_.now;
      last_heard_ = std::exchange(context_.heard, context_.now);
    }
    votes_ = {context_.id()};
    denials_.clear();

    std::set<std::size_t> busy;
    for (auto next = errands_.begin(); next != errands_.end();) {
      const auto [line, errand] = *next++;
      const bool is_stale = context_.now > errand.began + 2 * call_patience || (binding && errand.round != 0);
      is_stale ? finish(line) : void(busy.insert(errand.contact));
    }
    for (std::size_t index = 0; index < contacts_.size(); ++index) {
      const Contact& contact = contacts_[index];
      if (busy.contains(index) || context_.is_gone(contact.id) || (binding && contact.id.empty())) continue;
      errands_[context_.call(contact)] = {index, context_.now};
    }
    tally();
  }

  void on(const Answered& event, const Errand& /*errand*/) {
    errands_.at(event.line).round = round_;
    context_.send(event.line,
                  Canvass{charter().job, context_.id(), campaign_epoch_, charter().epoch, charter().index, binding_});
  }

  void on(const Unanswered& event, const Errand& errand) {
    errands_.erase(event.line);
    denials_.insert(contacts_[errand.contact].id);
    tally();
  }

  void on(const Closed& event, const Errand& errand) { on(Unanswered{event.line}, errand); }

  void on(const Received& event, const Errand& errand) {
    finish(event.line);
    if (const auto* redirect = std::get_if<Redirect>(&event.message)) {
      Contact contact = redirect->coordinator;
      if (contact.address.empty()) contact.address = event.route.address;
      if (contact.id != context_.id() && !context_.is_gone(contact.id)) lead = contact;
    }
    const auto* ballot = std::get_if<Ballot>(&event.message);
    if (ballot) highest_epoch_ = std::max(highest_epoch_, ballot->epoch);
    if (binding_ && errand.round != round_) return;
    if (ballot && ballot->granted) {
      votes_.insert(ballot->voter);
      if (binding_) last_heard_ = std::max(last_heard_, context_.now - ballot->quiet);
    } else {
      denials_.insert(contacts_[errand.contact].id);
    }
    tally();
  }

  void tally() {
    if (!has_a_vote(charter(), context_.id())) return;
    const auto is_possible = [&](const NodeId& id) {
      return votes_.contains(id) || (!context_.is_gone(id) && !denials_.contains(id));
    };
    if (binding_ && !by_majority(charter(), is_possible)) {
      binding_ = false;
      votes_ = {context_.id()};
      next_round_ = context_.now + context_.jitter(gap_);
    } else if (by_majority(charter(), [&](const NodeId& id) { return votes_.contains(id); })) {
      if (!binding_) return context_.now >= yield_until_ ? begin_round(true) : void();
      won = {charter(), asked_, last_heard_ + context_.timing.vacated()};
      if (charter().standing.node_count > 0) won->charter.standing.reason = loss_of(charter().holder);
    }
  }

  void finish(LineId line) {
    errands_.erase(line);
    context_.hang_up(line);
  }

  std::vector<Contact> contacts_;
  std::string council_names_;
  std::map<LineId, Errand> errands_;
  int round_ = 0;
  bool binding_ = false;
  int campaign_epoch_ = 0;
  int highest_epoch_ = 0;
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

std::unique_ptr<Election> elect_by_council(Context& context) { return std::make_unique<CouncilElection>(context); }

}  // namespace idistrun::membership
