#include "launcher/diagnosis/stacks.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>

#include "launcher/diagnosis/quantities.hpp"

namespace idistrun::diagnosis {
namespace {

constexpr std::array library_namespaces{"std::", "__gnu_cxx::", "idist::", "c10::", "c10d::", "at::", "torch::"};
constexpr std::array library_files{"libc.",   "libc-",   "libm.",   "libpthread", "libstdc++", "libgcc", "libgomp",
                                   "libomp",  "libiomp", "libmkl",  "libtorch",   "libc10",    "libmpi", "libidist",
                                   "libnccl", "libcuda", "libgloo", "ld-",        "[vdso]"};

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool is_library(const StackFrame& frame) {
  if (frame.line > 0)
    return frame.file.starts_with('<') || frame.file.find("/lib/python") != std::string::npos ||
           frame.file.find("/lib64/python") != std::string::npos;
  return std::ranges::any_of(library_namespaces, [&](const char* name) { return frame.function.starts_with(name); }) ||
         std::ranges::any_of(library_files, [&](const char* name) { return base_name(frame.file).starts_with(name); });
}

std::string frame_text(const StackFrame& frame, std::string_view file) {
  const std::string& name = frame.function.empty() ? std::string("?") : frame.function;
  return frame.line > 0 ? fmt::format("{} ({}:{})", name, file, frame.line)
                        : fmt::format("{} ({}+{:#x})", name, file, frame.offset);
}

const char* why_no_stack(const RankState& state) {
  if (state.condition == Condition::unreachable) return "the node did not answer";
  if (state.condition == Condition::exited) return "the worker has exited";
  if (state.condition == Condition::stopped) return "the process is stopped";
  if (!state.inspected) return "the program neither uses idist nor is a Python with idistrun's hook";
  return state.has_current_stack && !state.said.stack.empty() ? "" : "the process did not answer";
}

struct StackGroup {
  std::vector<int> ranks;
  std::vector<StackFrame> stack;
  std::string why_none;
};

std::vector<StackGroup> group_stacks(const Snapshot& job) {
  std::map<std::pair<std::string, std::vector<StackFrame>>, std::vector<int>> alike;
  for (const RankState& state : job) {
    const std::string why_none = why_no_stack(state);
    alike[{why_none, why_none.empty() ? state.said.stack : std::vector<StackFrame>()}].push_back(state.rank);
  }
  std::vector<StackGroup> groups;
  groups.reserve(alike.size());
  for (auto& [key, ranks] : alike) groups.push_back({std::move(ranks), key.second, key.first});
  std::ranges::sort(groups, {},
                    [](const StackGroup& each) { return std::pair(each.ranks.size(), each.ranks.front()); });
  return groups;
}

std::string hosts_of(const Snapshot& job, const std::vector<int>& ranks) {
  constexpr std::size_t hosts_shown = 4;
  std::vector<std::string_view> hosts;
  for (const int rank : ranks) {
    const std::string& host = job[rank].host;
    if (!host.empty() && (hosts.empty() || hosts.back() != host)) hosts.emplace_back(host);
  }
  if (hosts.empty()) return "";
  return hosts.size() > hosts_shown ? fmt::format(" on {} hosts", hosts.size())
                                    : fmt::format(" on {}", fmt::join(hosts, ", "));
}

}  // namespace

void read_python_frame(std::string_view line, std::vector<StackFrame>& stack) {
  constexpr std::string_view before_file = "  File \"", before_line = "\", line ", before_name = " in ";
  const auto file_end = line.rfind(before_line), name = line.rfind(before_name);
  if (!line.starts_with(before_file) || file_end == line.npos || name == line.npos || name < file_end) return;
  StackFrame frame{.function = std::string(line.substr(name + before_name.size())),
                   .file = std::string(line.substr(before_file.size(), file_end - before_file.size())),
                   .line = 1};
  std::from_chars(line.data() + file_end + before_line.size(), line.data() + name, frame.line);
  stack.push_back(std::move(frame));
}

std::string bare_name(std::string_view function) {
  constexpr std::string_view anonymous = "(anonymous namespace)::";
  std::string name;
  for (int depth = 0; !function.empty(); function.remove_prefix(1)) {
    if (function.starts_with(anonymous)) {
      function.remove_prefix(anonymous.size() - 1);
    } else if (depth == 0 && name.ends_with("::operator")) {
      return name + std::string(function.substr(0, function.find('(', 1)));
    } else if (function[0] == '<' || function[0] == '(' || function[0] == '[') {
      ++depth;
    } else if (function[0] == '>' || function[0] == ')' || function[0] == ']') {
      depth = std::max(depth - 1, 0);
    } else if (depth == 0 && function.starts_with(" const")) {
      function.remove_prefix(std::string_view(" const").size() - 1);
    } else if (depth == 0 && function[0] == ' ') {
      if (!function.starts_with(" [")) name.clear();  // What came before was the return type.
    } else if (depth == 0) {
      name += function[0];
    }
  }
  return name;
}

std::string place_in(const std::vector<StackFrame>& stack) {
  if (stack.empty()) return "";
  const auto own = std::ranges::find_if_not(stack, is_library);
  const StackFrame& frame = own == stack.end() ? stack.front() : *own;
  return frame_text(frame, base_name(frame.file));
}

std::string stacks_text(const Snapshot& job) {
  std::string text;
  for (const StackGroup& group : group_stacks(job)) {
    text += fmt::format("{}{}{}:\n", text.empty() ? "" : "\n", rank_list(group.ranks), hosts_of(job, group.ranks));
    if (!group.why_none.empty()) text += fmt::format("    no stack: {}\n", group.why_none);
    for (const StackFrame& frame : group.stack) text += fmt::format("    {}\n", frame_text(frame, frame.file));
  }
  return text;
}

nlohmann::json stacks_json(const Snapshot& job) {
  nlohmann::json groups = nlohmann::json::array();
  for (const StackGroup& group : group_stacks(job)) {
    nlohmann::json frames = nlohmann::json::array();
    for (const StackFrame& frame : group.stack) {
      frames.push_back({{"function", frame.function}, {"file", frame.file}});
      frame.line > 0 ? frames.back()["line"] = frame.line : frames.back()["offset"] = frame.offset;
    }
    groups.push_back({{"ranks", group.ranks}, {"frames", frames}});
    if (!group.why_none.empty()) groups.back()["obstacle"] = group.why_none;
  }
  return groups;
}

}  // namespace idistrun::diagnosis
