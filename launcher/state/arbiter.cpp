#include "launcher/state/arbiter.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace idistrun::state {
namespace {

constexpr std::int64_t nobody = -1;

struct Candidate {
  std::optional<CommitFacts> counted;
  bool is_in_memory = false;
  std::map<std::int64_t, std::vector<std::int64_t>> holders;  // by part
};

Choice choice_of(const CommitFacts& commit, const Candidate& candidate) {
  Choice choice{.commit = commit, .is_from_disk = !candidate.is_in_memory};
  const auto& holders = candidate.holders;
  if (holders.contains(shared_part)) choice.shared_holders = holders.at(shared_part);
  choice.is_lost = commit.has_shared_part && choice.shared_holders.empty();
  for (std::int64_t rank = 0; rank < commit.world_size && !choice.is_lost; ++rank) {
    choice.is_lost = !holders.contains(rank);
    choice.holders.push_back(choice.is_lost ? nobody : holders.at(rank)[rank % std::ssize(holders.at(rank))]);
  }
  return choice;
}

// Another job may have written to the folder meanwhile, so what is in memory goes first.
std::optional<std::int64_t> origin_of(const std::map<CommitId, Candidate>& candidates) {
  std::optional<std::int64_t> newest;
  for (const Candidate& candidate : candidates | std::views::values | std::views::reverse) {
    if (candidate.counted && candidate.is_in_memory) return candidate.counted->origin;
    if (candidate.counted && !newest) newest = candidate.counted->origin;
  }
  return newest;
}

}  // namespace

std::vector<Choice> choose_commits(const std::vector<Inventory>& inventories) {
  std::map<std::string, std::map<CommitId, Candidate>> states;
  for (const Inventory& inventory : inventories) {
    for (const Holding& holding : inventory.holdings) {
      Candidate& candidate = states[holding.commit.name][holding.commit.id];
      if (holding.is_counted) candidate.counted = holding.commit;
      candidate.is_in_memory |= !holding.is_on_disk;
      for (const std::int64_t part : holding.parts) candidate.holders[part].push_back(inventory.node);
    }
  }
  std::vector<Choice> choices;
  for (const auto& [_, candidates] : states) {
    const auto origin = origin_of(candidates);
    std::optional<Choice> newest;
    std::int64_t other_step = -1;
    for (const Candidate& candidate : candidates | std::views::values | std::views::reverse) {
      if (!candidate.counted) continue;
      const bool is_other = candidate.counted->origin != origin;
      if (is_other) other_step = std::max(other_step, candidate.counted->step);
      if (is_other || (newest && !newest->is_lost)) continue;
      Choice choice = choice_of(*candidate.counted, candidate);
      if (newest && choice.is_lost) continue;
      if (newest) choice.lost_step = newest->commit.step;
      newest = std::move(choice);
    }
    if (newest) choices.emplace_back(std::move(*newest)).other_step = other_step;
  }
  return choices;
}

void add_vote(std::optional<Vote>& sum, const Vote& vote) {
  if (!sum) sum = vote;
  sum->differs |= vote.differs || vote.fingerprint != sum->fingerprint;
  if (sum->error.empty()) sum->error = vote.error;
}

std::optional<Message> Arbiter::hear(const Message& message) {
  if (const auto* inventory = std::get_if<Inventory>(&message)) return take(*inventory);
  if (std::holds_alternative<Gone>(message) && !std::exchange(is_over_, true)) return message;
  const auto* vote = std::get_if<Vote>(&message);
  if (!vote) return std::nullopt;
  Ballot& ballot = ballots_[vote->name];
  add_vote(ballot.sum, *vote);
  if (++ballot.votes < inventories_.size()) return std::nullopt;
  return Verdict{std::exchange(ballot, {}).sum.value_or(*vote)};
}

std::optional<Message> Arbiter::take(const Inventory& inventory) {
  if (inventory.node < 0 || inventory.node >= std::ssize(inventories_)) return std::nullopt;
  inventories_[inventory.node] = inventory;
  for (const Holding& holding : inventory.holdings) epoch_ = std::max(epoch_, holding.commit.id.epoch + 1);
  if (++heard_ != inventories_.size()) return std::nullopt;
  Plan plan{.epoch = epoch_,
            .choices = choose_commits(inventories_),
            .has_only_newcomers = std::ranges::all_of(inventories_, &Inventory::is_newcomer)};
  for (const Inventory& each : inventories_) plan.nodes.push_back(each.address);
  return plan;
}

}  // namespace idistrun::state
