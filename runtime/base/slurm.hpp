// What SLURM's variables say of a job step. The launcher and the library both find their peers from it.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace idist::slurm {

inline constexpr std::size_t host_list_limit = 65536;
inline constexpr std::size_t host_name_limit = 255;

// Looks up a variable. An empty one counts as not set.
using Variables = std::function<std::optional<std::string>(const char*)>;

namespace detail {

inline std::optional<std::uint64_t> whole_number(std::string_view text) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

// "1,08-10" is 1, 08, 09 and 10: the lower bound sets the width. Empty if it is malformed.
inline std::vector<std::string> expand_ranges(std::string_view text) {
  std::vector<std::string> numbers;
  for (std::size_t start = 0; start <= text.size();) {
    const std::string_view range = text.substr(start, text.find(',', start) - start);
    const std::string_view first = range.substr(0, range.find('-'));
    const auto low = whole_number(first);
    const auto high = first == range ? low : whole_number(range.substr(first.size() + 1));
    if (!low || !high || *high < *low || *high - *low >= host_list_limit - numbers.size()) return {};
    if (first.size() > host_name_limit) return {};
    for (std::uint64_t step = 0; step <= *high - *low; ++step) {
      const std::string digits = std::to_string(*low + step);
      numbers.push_back(std::string(first.size() - std::min(first.size(), digits.size()), '0') + digits);
    }
    start += range.size() + 1;
  }
  return numbers;
}

inline std::vector<std::string> expand_pattern(std::string_view text) {
  std::vector<std::string> names(1);
  while (!text.empty()) {
    const bool ranged = text.front() == '[';
    const std::size_t end = ranged ? text.find(']') : std::min(text.find_first_of("[]"), text.size());
    if (end == 0 || end == std::string_view::npos) return {};
    const auto tails = ranged ? expand_ranges(text.substr(1, end - 1)) : std::vector{std::string(text.substr(0, end))};
    if (names.size() * tails.size() > host_list_limit) return {};
    std::vector<std::string> longer;
    for (const std::string& name : names) {
      for (const std::string& tail : tails) {
        if (name.size() + tail.size() > host_name_limit) return {};
        longer.push_back(name + tail);
      }
    }
    names = std::move(longer);
    text.remove_prefix(ranged ? end + 1 : end);
  }
  return names;
}

}  // namespace detail

// Splits at the commas and blanks that are outside brackets.
inline std::vector<std::string_view> list_entries(std::string_view text) {
  std::vector<std::string_view> entries;
  bool bracketed = false;
  for (std::size_t start = 0, end = 0; end <= text.size(); ++end) {
    const char c = end < text.size() ? text[end] : ',';
    if (c == '[' || c == ']') bracketed = c == '[';
    if (end < text.size() && (bracketed || std::string_view(", \t\n").find(c) == std::string_view::npos)) continue;
    if (end > start) entries.push_back(text.substr(start, end - start));
    start = end + 1;
  }
  return entries;
}

// As `scontrol show hostnames` does. Empty if the list is malformed or above a limit.
inline std::vector<std::string> expand_host_list(std::string_view text) {
  std::vector<std::string> hosts;
  for (const std::string_view entry : list_entries(text)) {
    const auto names = detail::expand_pattern(entry);
    if (names.empty() || hosts.size() + names.size() > host_list_limit) return {};
    hosts.insert(hosts.end(), names.begin(), names.end());
  }
  return hosts;
}

// The ports, in order of choice, for the job that is called `name`. They lie below those that Linux hands out by
// itself, and below torchrun's.
inline std::vector<int> ports_for(std::string_view name) {
  std::uint64_t hash = 14695981039346656037U;  // FNV-1a, since std::hash may differ between builds
  for (const char c : name) hash = (hash ^ static_cast<unsigned char>(c)) * 1099511628211U;
  std::vector<int> ports(8);
  for (std::size_t i = 0; i < ports.size(); ++i) ports[i] = static_cast<int>(20000 + (hash % 9000 + i * 1103) % 9000);
  return ports;
}

struct Step {
  std::string name;  // such as slurm-4711.0
  std::vector<std::string> hosts;
  int task_count = 1;
  int task = 0;  // this process's
  int node = 0;  // as an index of `hosts`
};

// What a process can learn of its start without trusting variables. slurm_lineage.hpp reads it.
struct Lineage {
  std::string step;  // that it descends from, such as "4711.0" or "4711.batch"; empty if none can be seen
  bool has_terminal = false;
};

inline std::string step_id(const Variables& variables) {
  return variables("SLURM_STEP_ID").value_or(variables("SLURM_STEPID").value_or(""));
}

// sbatch and salloc pass on the variables of the step that they are called in, and the new job overwrites only some.
inline bool is_step_inherited(const Variables& variables, const Lineage& lineage) {
  const std::size_t dot = lineage.step.find('.');
  // A container may hide our ancestors. srun gives each task SLURM_UMASK, which SLURM takes from a batch script.
  if (dot == std::string::npos) return variables("ENVIRONMENT") == "BATCH" && !variables("SLURM_UMASK");
  const std::string job = lineage.step.substr(0, dot), step = lineage.step.substr(dot + 1);
  // The parts of a heterogeneous job have numbers of their own, while their tasks are told the first part's.
  const bool is_comparable = detail::whole_number(job) && !variables("SLURM_HET_SIZE");
  return step == "batch" || (is_comparable && variables("SLURM_JOB_ID").value_or(job) != job);
}

// Whether the step's variables, if there are any, describe this process and its peers.
inline bool is_task(const Variables& variables, const Lineage& lineage) {
  constexpr std::uint64_t first_reserved_step = 0xfffffff0;
  if (detail::whole_number(step_id(variables)) >= first_reserved_step) return false;
  // `srun --pty` sets the variable for its shell. Steps that the shell starts inherit it, but not the terminal.
  if (lineage.has_terminal && variables("SLURM_PTY_PORT")) return false;
  return !is_step_inherited(variables, lineage);
}

// Nothing in a batch script or an interactive shell, although those have many of a task's variables.
// Throws std::invalid_argument, naming the variable, if the step's description makes no sense.
inline std::optional<Step> read_step(const Variables& variables, const Lineage& lineage) {
  const std::string id = step_id(variables);
  const auto list = variables("SLURM_STEP_NODELIST");
  if (!list || !detail::whole_number(id) || !is_task(variables, lineage)) return std::nullopt;

  Step step{"slurm-" + variables("SLURM_JOB_ID").value_or("") + "." + id, expand_host_list(*list)};
  if (step.hosts.empty()) {
    throw std::invalid_argument("SLURM_STEP_NODELIST '" + list->substr(0, 200) +
                                "' is no host list; expected one such as a,b[001,003-005]");
  }
  const auto read = [&](const char* name, std::uint64_t fallback, std::uint64_t low, std::uint64_t high) {
    const auto text = variables(name);
    const auto value = text ? detail::whole_number(*text) : fallback;
    if (value && *value >= low && *value <= high) return static_cast<int>(*value);
    throw std::invalid_argument(std::string(name) + " '" + text.value_or("").substr(0, 200) +
                                "' does not fit the step: expected a number from " + std::to_string(low) + " to " +
                                std::to_string(high));
  };
  step.task_count = read("SLURM_STEP_NUM_TASKS", step.hosts.size(), step.hosts.size(), 1 << 30);
  step.node = read("SLURM_NODEID", 0, 0, step.hosts.size() - 1);
  step.task = read("SLURM_PROCID", step.node, 0, step.task_count - 1);
  return step;
}

}  // namespace idist::slurm
