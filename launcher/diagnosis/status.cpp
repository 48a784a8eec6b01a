#include "launcher/diagnosis/status.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/diagnosis/waits.hpp"

namespace idistrun::diagnosis {
namespace {

bool is_blocked(const RankState& state) { return is_waiting(state) && !state.said.wait.queued; }
bool is_there(const RankState& state) {
  return state.condition != Condition::exited && state.condition != Condition::unreachable;
}

const char* state_name(const RankState& state) {
  if (state.condition == Condition::unreachable) return "unreachable";
  if (state.condition == Condition::exited) return "exited";
  if (state.since_debugger == 0) return "in a debugger";
  if (state.condition == Condition::stopped) return "stopped";
  if (state.condition == Condition::blocked_on_output) return "blocked on output";
  if (is_blocked(state)) return "waiting";
  return state.condition == Condition::in_kernel ? "in disk wait" : "running";
}

double value_of(const Heartbeat::Number& number) { return std::strtod(number.value.c_str(), nullptr); }

// Empty if no rank has told of any.
std::string progress_text(const Snapshot& job) {
  const auto row = [](const auto&... cells) { return fmt::format("{:>4}  {:>10}  {:>12}{}\n", cells...); };
  std::string text;
  for (const RankState& state : job) {
    const Heartbeat& beat = state.heartbeat;
    std::string numbers;
    for (const Heartbeat::Number& number : beat.numbers)
      numbers += fmt::format("  {}={:g}", number.name, value_of(number));
    if (beat.step || !numbers.empty())
      text += row(state.rank, beat.step ? std::to_string(*beat.step) : "-", beat.rate ? rate_text(*beat.rate) : "-",
                  numbers);
  }
  return text.empty() ? "" : "\n" + row("RANK", "STEP", "RATE", "  NUMBERS") + text;
}

std::optional<int> most_awaited(const std::vector<Lateness>& ranks) {
  const auto latest = std::ranges::max_element(ranks, {}, &Lateness::weight);
  if (latest == ranks.end() || latest->times == 0) return std::nullopt;
  return static_cast<int>(latest - ranks.begin());
}

}  // namespace

std::string status_text(const Snapshot& job) {
  std::size_t host_width = std::string_view("HOST").size();
  for (const RankState& state : job) host_width = std::max(host_width, state.host.size());
  const auto row = [&](const auto& rank, const auto& host, const auto&... rest) {
    return fmt::format("{:>4}  {:<{}}", rank, host, host_width) +
           fmt::format("  {:>7}  {:>5}  {:>9}  {:>11}  {:>4}  {}\n", rest...);
  };
  const std::vector<Lateness> lateness = measure_lateness(job);
  std::string text = row("RANK", "HOST", "PID", "CPU", "MEMORY", "COLLECTIVES", "LATE", "STATE");
  for (const RankState& state : job) {
    const auto if_known = [](bool is_known, const std::string& value) { return is_known ? value : "-"; };
    std::string doing = state_name(state);
    if (doing == "waiting") doing += fmt::format(" {:.0f} s in {}", state.waited, describe(state.said.wait));
    if (const auto& sections = state.heartbeat.sections; !sections.empty())
      doing += fmt::format(", {:.0f} s in section \"{}\"", sections.back().seconds, sections.back().name);
    text +=
        row(state.rank, if_known(!state.host.empty(), state.host), if_known(state.pid > 0, std::to_string(state.pid)),
            if_known(is_there(state), fmt::format("{:.0f}%", state.cpu_percent)),
            if_known(is_there(state), size_text(state.memory_bytes)),
            if_known(state.inspected, std::to_string(state.said.collectives)),
            if_known(state.inspected, std::to_string(lateness[state.rank].times)), doing);
  }
  if (const auto rank = most_awaited(lateness)) {
    const Lateness& late = lateness[*rank];
    text += fmt::format("the others most often wait for rank {}: it was last to {}, by {:.2f} s in all\n", *rank,
                        counted(late.times, "recent call"), late.seconds);
  }
  return text + progress_text(job);
}

nlohmann::json status_json(const Snapshot& job) {
  using Value = nlohmann::json;
  const auto if_known = [](bool is_known, const Value& value) { return is_known ? value : Value(); };
  const std::vector<Lateness> lateness = measure_lateness(job);
  Value ranks = Value::array();
  for (const RankState& state : job) {
    const Heartbeat& beat = state.heartbeat;
    Value numbers = Value::object();
    for (const Heartbeat::Number& number : beat.numbers) numbers[number.name] = value_of(number);
    ranks.push_back({{"rank", state.rank},
                     {"node_rank", state.node},
                     {"host", if_known(!state.host.empty(), state.host)},
                     {"pid", if_known(state.pid > 0, state.pid)},
                     {"state", state_name(state)},
                     {"cpu_percent", if_known(is_there(state), std::round(state.cpu_percent))},
                     {"memory_bytes", if_known(is_there(state), state.memory_bytes)},
                     {"collectives", if_known(state.inspected, state.said.collectives)},
                     {"times_late", if_known(state.inspected, lateness[state.rank].times)},
                     {"waiting_in", if_known(is_blocked(state), describe(state.said.wait))},
                     {"waiting_seconds", if_known(is_blocked(state), std::round(state.waited * 10) / 10)},
                     {"step", beat.step ? Value(*beat.step) : Value()},
                     {"steps_per_second", beat.rate ? Value(*beat.rate) : Value()},
                     {"numbers", numbers},
                     {"section", beat.sections.empty() ? Value() : Value(beat.sections.back().name)}});
  }
  const auto rank = most_awaited(lateness);
  return {{"ranks", ranks}, {"most_awaited", if_known(rank.has_value(), rank.value_or(0))}};
}

}  // namespace idistrun::diagnosis
