#include "launcher/report/goodput.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <ranges>

namespace idistrun::report {
namespace {

// By generation, the last entry of the node that came furthest.
std::map<int, const Progress*> furthest_entries(const History& job) {
  std::map<int, const Progress*> furthest;
  for (const NodeHistory& node : job.nodes) {
    for (const LauncherRun* launcher : node.launchers) {
      for (const NodeAttempt& attempt : launcher->attempts) {
        if (attempt.progress.empty() || !attempt.progress.back().step) continue;
        const Progress*& best = furthest[attempt.generation];
        if (!best || attempt.progress.back().step > best->step) best = &attempt.progress.back();
      }
    }
  }
  return furthest;
}

}  // namespace

std::optional<Goodput> goodput_of(const History& job) {
  const std::map<int, const Progress*> entries = furthest_entries(job);
  const auto is_counted = [](const auto& entry) { return entry.second->first_step.has_value(); };
  if (entries.empty() || !std::ranges::all_of(entries, is_counted)) return std::nullopt;

  Goodput goodput;
  const auto count = [](std::int64_t first, std::int64_t last) { return std::max<std::int64_t>(last - first + 1, 0); };
  // Steps have at most 15 digits, but a log may have any number of generations.
  const auto add = [](std::int64_t& sum, std::int64_t more) { sum = std::min(sum + more, std::int64_t{1} << 62); };
  std::int64_t reached = -1;
  for (const auto& [_, entry] : entries) {
    add(goodput.steps, count(*entry->first_step, *entry->step));
    add(goodput.redone, count(*entry->first_step, std::min(*entry->step, reached)));
    reached = std::max(reached, *entry->step);
  }
  std::int64_t last_kept = std::numeric_limits<std::int64_t>::max();
  for (const auto& [generation, entry] : entries | std::views::reverse) {
    const std::int64_t first = *entry->first_step, last = *entry->step;
    // The first step has no start that is known, and is taken to be like the others.
    const Seconds each(last > first ? entry->stepping_seconds / static_cast<double>(last - first) : 0);
    const GenerationHistory& whole = job.generation(generation);
    goodput.useful +=
        std::min(each * static_cast<double>(count(first, std::min(last, last_kept))), whole.ended - whole.began);
    last_kept = std::min(last_kept, first - 1);
  }
  return goodput;
}

}  // namespace idistrun::report
