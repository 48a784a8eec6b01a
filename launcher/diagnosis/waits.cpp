#include "launcher/diagnosis/waits.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>

namespace idistrun::diagnosis {
namespace {

// A smaller lead is within the noise of scheduling, and of the nodes' clocks.
constexpr double least_delay = 0.002;
// So that a slow start, or a checkpoint, does not outweigh a rank that is late at every step.
constexpr double heaviest_delay = 0.1;

struct GroupMember {
  int rank;
  const GroupProgress* progress;
};
using Memberships = std::map<std::string, std::vector<GroupMember>>;

Memberships memberships(const Snapshot& job) {
  Memberships groups;
  for (const RankState& state : job) {
    if (!state.answered) continue;
    for (const GroupProgress& group : state.said.groups) groups[group.id()].push_back({state.rank, &group});
  }
  return groups;
}

// A rank that says nothing may be any group's missing member. One that was stopped inside a call holds it up too.
std::vector<int> participants(const Snapshot& job, const Memberships& groups, const Wait& wait) {
  std::vector<int> ranks = wait.peers;
  std::erase_if(ranks, [&](int rank) { return rank < 0 || rank >= std::ssize(job); });
  if (!wait.peers.empty()) return ranks;
  const auto group = groups.find(wait.group);
  if (group == groups.end() || group->second.front().progress->size == std::ssize(job)) {
    ranks.resize(job.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    return ranks;
  }
  for (const GroupMember& member : group->second) ranks.push_back(member.rank);
  if (std::ssize(ranks) >= group->second.front().progress->size) return ranks;
  for (const RankState& state : job) {
    const auto& known = state.said.groups;
    const bool was_member = std::ranges::count(known, wait.group, &GroupProgress::id) > 0;
    if (!state.answered && (was_member || known.empty())) ranks.push_back(state.rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

bool holds_up(const RankState& state, const Wait& wait) {
  const Wait& own = state.said.wait;
  const auto group = std::ranges::find(state.said.groups, wait.group, &GroupProgress::id);
  const bool has_entered = wait.number > 0 && group != state.said.groups.end() && group->entered >= wait.number;
  if (state.condition == Condition::exited) return !(state.has_finished && has_entered);
  if (!state.answered || state.condition == Condition::stopped || is_message(wait) || wait.anyone) return true;
  if (wait.joining) return !own.joining;
  if (wait.number == 0) return own.operation != wait.operation;
  if (own.group == wait.group && own.number == wait.number) return own.operation != wait.operation;
  return !has_entered;
}

double in_seconds(std::int64_t later, std::int64_t earlier) {
  return (static_cast<double>(later) - static_cast<double>(earlier)) / 1e6;
}

// Charges each collective's delay, from the last but one arrival on, to the last.
void add_past_delays(const std::vector<GroupMember>& members, std::vector<Lateness>& ranks) {
  std::int64_t first = 1, last = std::numeric_limits<std::int64_t>::max();
  for (const auto& [_, progress] : members) {
    if (progress->entered <= 0) return;
    first = std::max(first, progress->entered - std::ssize(progress->arrivals) + 1);
    last = std::min(last, progress->entered);
  }
  for (std::int64_t number = last; number >= first; --number) {
    std::vector<std::pair<std::int64_t, int>> arrivals;
    arrivals.reserve(members.size());
    for (const auto& [rank, progress] : members) {
      arrivals.emplace_back(progress->arrivals.rbegin()[progress->entered - number], rank);
    }
    std::ranges::partial_sort(arrivals, arrivals.begin() + 2, std::greater());
    const double delay = in_seconds(arrivals[0].first, arrivals[1].first);
    if (delay < least_delay) continue;
    const int rank = arrivals[0].second;
    ++ranks[rank].times;
    ranks[rank].seconds += delay;
    ranks[rank].weight += std::min(delay, heaviest_delay);
  }
}

}  // namespace

std::string describe(const Wait& wait) {
  std::string text = wait.operation;
  if (wait.number > 0) text += fmt::format(" #{}", wait.number);
  if (!wait.data.empty()) text += fmt::format(" ({})", wait.data);
  const std::string name = wait.group.substr(0, wait.group.rfind('@'));
  if (wait.number > 0 && name != "0") text += " of group " + name;
  return text;
}

bool is_message(const Wait& wait) { return wait.operation == "send" || wait.operation == "recv"; }

bool is_waiting(const RankState& state) {
  return state.answered && state.said.wait && state.condition != Condition::stopped;
}

std::vector<CallGroup> find_call_groups(const Snapshot& job, double seconds) {
  std::map<Wait, std::vector<int>> by_call;
  for (const RankState& state : job) {
    if (is_waiting(state) && state.waited >= seconds) by_call[state.said.wait].push_back(state.rank);
  }
  const Memberships groups = memberships(job);
  std::vector<CallGroup> call_groups;
  for (auto& [wait, ranks] : by_call) {
    const auto wait_of = [&](int rank) { return job[rank].waited; };
    const double waited = wait_of(std::ranges::min(ranks, {}, wait_of));
    CallGroup call_group{wait, std::move(ranks), participants(job, groups, wait),
                         wait.anyone || (is_message(wait) && wait.peers.empty()), waited};
    std::erase_if(call_group.awaited, [&](int rank) {
      return std::ranges::binary_search(call_group.ranks, rank) || !holds_up(job[rank], call_group.wait);
    });
    if (!wait.queued || !call_group.awaited.empty()) call_groups.push_back(std::move(call_group));
  }
  std::ranges::sort(call_groups, std::greater(), [&](const CallGroup& each) {
    return std::tuple(each.ranks.size(), job[each.ranks[0]].said.repeats, -each.ranks[0]);
  });
  return call_groups;
}

std::vector<Lateness> measure_lateness(const Snapshot& job) {
  std::vector<Lateness> ranks(job.size());
  std::vector<double> present(job.size());
  for (const auto& [_, members] : memberships(job)) {
    if (members.size() > 1) add_past_delays(members, ranks);
  }
  for (const CallGroup& call_group : find_call_groups(job, least_delay)) {
    if (call_group.needs_any) continue;
    for (const int rank : call_group.awaited) {
      if (!is_waiting(job[rank])) present[rank] = std::max(present[rank], call_group.waited);
    }
  }
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    ranks[rank].times += present[rank] > 0 ? 1 : 0;
    ranks[rank].seconds += present[rank];
    ranks[rank].weight += present[rank];
  }
  return ranks;
}

}  // namespace idistrun::diagnosis
