#include "launcher/state/holdings.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace idistrun::state {

std::vector<Holding> Holdings::inventory() const {
  std::vector<Holding> holdings;
  const auto add = [&](const Commit& commit, bool is_counted, bool is_on_disk) {
    const auto parts = std::views::keys(commit.parts);
    holdings.push_back({commit.facts, is_counted, is_on_disk, {parts.begin(), parts.end()}});
  };
  for (const auto& [_, kept] : states_) {
    if (kept.counted) add(*kept.counted, true, false);
    add(kept.next, false, false);
  }
  for (const Commit& commit : stored_) add(commit, !commit.is_undecided, true);
  return holdings;
}

void Holdings::adopt(const Plan& plan) {
  epoch_ = plan.epoch;
  std::map<std::string, Kept> earlier = std::exchange(states_, {});
  for (const Choice& choice : plan.choices) {
    // Also if it is lost: nodes that have left may yet write the other parts to the folder.
    Commit chosen{choice.commit};
    const auto take = [&](const Commit& commit) {
      if (commit.facts.name == chosen.facts.name && commit.facts.id == chosen.facts.id)
        chosen.parts.insert(commit.parts.begin(), commit.parts.end());
    };
    const Kept& kept = earlier[choice.commit.name];
    if (kept.counted) take(*kept.counted);
    take(kept.next);
    std::ranges::for_each(stored_, take);
    next(choice.commit.name);
    states_[choice.commit.name].counted = std::move(chosen);
  }
}

Commit* Holdings::counted(const std::string& name) {
  const auto found = states_.find(name);
  return found != states_.end() && found->second.counted ? &*found->second.counted : nullptr;
}

bool Holdings::has_counted() const {
  return std::ranges::any_of(states_, [](const auto& each) { return each.second.counted.has_value(); });
}

std::vector<const Commit*> Holdings::worth_writing() const {
  std::vector<const Commit*> commits;
  const auto is_in_memory = [](const auto& each) { return each.second.buffer->path().empty(); };
  for (const auto& [_, kept] : states_) {
    if (kept.counted && std::ranges::any_of(kept.counted->parts, is_in_memory)) commits.push_back(&*kept.counted);
    if (kept.next.is_undecided) commits.push_back(&kept.next);
  }
  return commits;
}

Commit& Holdings::next(const std::string& name) {
  return states_.try_emplace(name, Kept{.next = {{.name = name, .id = {epoch_, 1}}}}).first->second.next;
}

Part& Holdings::next_part(const std::string& name, std::int64_t part, std::int64_t size) {
  auto& parts = next(name).parts;
  if (!parts.contains(part)) parts[part] = {std::make_shared<Buffer>()};
  parts[part].buffer->reserve(size);
  return parts[part];
}

void Holdings::conclude(const std::string& name, bool has_counted) {
  Commit made = std::exchange(next(name), {});
  made.is_undecided = false;
  Kept& kept = states_.at(name);
  kept.next.facts = {.name = name, .id = {epoch_, made.facts.id.number + 1}};
  if (!has_counted) return;
  // An earlier generation's ranks may have been on other nodes.
  if (kept.counted && kept.counted->facts.id.epoch == epoch_) kept.next.parts = std::move(kept.counted->parts);
  if (!made.facts.has_shared_part) {
    made.parts.erase(shared_part);
    kept.next.parts.erase(shared_part);
  }
  kept.counted = std::move(made);
}

}  // namespace idistrun::state
