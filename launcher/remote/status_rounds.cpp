#include "launcher/remote/status_rounds.hpp"

#include <algorithm>
#include <climits>
#include <utility>

namespace idistrun::remote {
namespace {

constexpr std::size_t status_rounds_limit = 16;
constexpr std::size_t nodes_asked_limit = 16;
// How long a node has the round to itself, and how long it is waited for at all. A survey takes 5 s if a node is
// silent.
constexpr std::chrono::seconds turn_to_take{1}, time_to_take{5}, turn_to_answer{8}, time_to_answer{12};
constexpr std::chrono::seconds longest_round{25};  // less than --status waits

}  // namespace

std::optional<int> StatusRounds::begin(bool stacks, Time now) {
  if (rounds_.size() == status_rounds_limit) return std::nullopt;
  last_round_ = last_round_ % INT_MAX + 1;
  rounds_[last_round_] = {.stacks = stacks, .began = now, .ask_next_at = now, .give_up_at = now};
  return last_round_;
}

void StatusRounds::hear(int process, const control::NodeReport& report, Time now) {
  using Kind = control::NodeReport::Kind;
  if (report.kind == Kind::started) processes_[report.node] = process;
  if (report.kind == Kind::verdict || report.kind == Kind::left) forget(report.node);
  if (report.kind == Kind::status_taken || report.kind == Kind::status_part || report.kind == Kind::status)
    hear_answer(report, now);
}

void StatusRounds::hear_answer(const control::NodeReport& report, Time now) {
  unheard_.erase(report.node);
  const auto found = rounds_.find(report.code);
  if (found == rounds_.end() || found->second.result || !found->second.awaited.contains(report.node)) return;
  Round& round = found->second;
  std::string& answer = round.awaited.at(report.node);
  answer += report.text;
  if (answer.size() > control::status_answer_limit) {
    round.result = {report.code, Conclude::Kind::too_large};
  } else if (report.kind != control::NodeReport::Kind::status) {
    round.ask_next_at = now + turn_to_answer;
    round.give_up_at = now + time_to_answer;
  } else if (answer.empty()) {
    round.awaited.erase(report.node);
    round.ask_next_at = now;
    // Another node may be at work on it.
    if (std::ranges::all_of(round.awaited, [this](const auto& each) { return unheard_.contains(each.first); }))
      round.give_up_at = std::min(round.give_up_at, now + turn_to_take);
  } else {
    round.result = {report.code, Conclude::Kind::answered, std::move(answer)};
  }
}

void StatusRounds::ended(int process) {
  for (const auto& [node, its_process] : std::map(processes_)) {
    if (its_process == process) forget(node);
  }
}

void StatusRounds::forget(int node) {
  processes_.erase(node);
  unheard_.erase(node);
  for (auto& [_, round] : rounds_) round.awaited.erase(node);
}

// The oldest nodes are the likeliest to have workers, and to be the coordinator.
std::optional<int> StatusRounds::choose_node(const Round& round) const {
  if (round.asked.size() == nodes_asked_limit) return std::nullopt;
  std::optional<int> last_resort;
  for (const auto& [node, _] : processes_) {
    if (round.asked.contains(node)) continue;
    if (!unheard_.contains(node)) return node;
    if (!last_resort) last_resort = node;
  }
  return last_resort;
}

std::vector<StatusRounds::Action> StatusRounds::advance(Time now) {
  std::vector<Action> actions;
  for (auto& [number, round] : rounds_) {
    const bool is_due = !round.result && (round.awaited.empty() || now >= round.ask_next_at);
    if (const auto node = is_due ? choose_node(round) : std::nullopt) {
      round.asked.insert(*node);
      round.awaited[*node];
      unheard_.insert(*node);
      round.ask_next_at = now + turn_to_take;
      round.give_up_at = std::max(round.give_up_at, now + time_to_take);
      actions.emplace_back(Ask{processes_.at(*node), {*node, number, round.stacks}});
    } else if (is_due) {
      round.ask_next_at = round.give_up_at;
    }
    if (!round.result && (round.awaited.empty() || now >= std::min(round.give_up_at, round.began + longest_round))) {
      const bool are_all_silent = !round.awaited.empty() && round.awaited.size() == round.asked.size();
      round.result = {number, are_all_silent ? Conclude::Kind::silence : Conclude::Kind::no_workers};
    }
    if (round.result) actions.emplace_back(std::move(*round.result));
  }
  std::erase_if(rounds_, [](const auto& each) { return each.second.result.has_value(); });
  return actions;
}

std::optional<StatusRounds::Time> StatusRounds::deadline() const {
  std::optional<Time> first;
  for (const auto& [_, round] : rounds_)
    first = std::min({first.value_or(Time::max()), round.ask_next_at, round.give_up_at, round.began + longest_round});
  return first;
}

}  // namespace idistrun::remote
