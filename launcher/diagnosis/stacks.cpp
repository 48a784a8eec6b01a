#include "launcher/diagnosis/stacks.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <tuple>

#include "launcher/diagnosis/quantities.hpp"

namespace idistrun::diagnosis {
namespace {

constexpr std::array library_namespaces{"std::", "__gnu_cxx::", "idist::", "c10::", "c10d::", "at::", "torch::"};
constexpr std::array library_files{"libc.",   "libc-",   "libm.",   "libpthread", "libstdc++", "libgcc", "libgomp",
                                   "libomp",  "libiomp", "libmkl",  "libtorch",   "libc10",    "libmpi", "libidist",
                                   "libnccl", "libcuda", "libgloo", "ld-",        "[vdso]"};

// Debug information leaves out the namespace of many an inlined function, but never its header.
constexpr std::array library_headers{"/usr/include/",  "/usr/local/include/", "/include/c++/",   "/lib/gcc/",
                                     "/lib/clang/",    "/site-packages/",     "/dist-packages/", "/include/torch/",
                                     "/include/ATen/", "/include/c10/",       "/include/idist/", "/include/boost/",
                                     "/include/fmt/",  "/include/pybind11/"};

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool is_native(const StackFrame& frame) { return frame.line <= 0 || !frame.source.empty(); }

const std::string& file_shown(const StackFrame& frame) { return frame.source.empty() ? frame.file : frame.source; }

bool is_library(const StackFrame& frame) {
  if (!is_native(frame))
    return frame.file.starts_with('<') || frame.file.find("/lib/python") != std::string::npos ||
           frame.file.find("/lib64/python") != std::string::npos;
  const auto is_in = [&](const char* folder) { return frame.source.find(folder) != std::string::npos; };
  return std::ranges::any_of(library_namespaces, [&](const char* name) { return frame.function.starts_with(name); }) ||
         std::ranges::any_of(library_headers, is_in) || is_library_file(frame.file);
}

// `place` is such as "train.cpp:88 (discriminator 2)", "train.cpp:?" or "??:0".
SourceLine read_source_line(std::string_view function, std::string_view place) {
  constexpr std::size_t longest_function = 200, longest_path = 400;
  const std::size_t colon = std::min(place.rfind(':'), place.size());
  const std::string_view path = place.substr(0, colon), number = place.substr(std::min(colon + 1, place.size()));
  SourceLine read{function == "??" ? "" : bare_name(function).substr(0, longest_function),
                  std::string(path.substr(path.size() - std::min(path.size(), longest_path)))};
  if (!path.empty() && path != "??") std::from_chars(number.data(), number.data() + number.size(), read.line);
  return read;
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
  std::vector<StackFrame> loader_stack;
};

std::vector<StackGroup> group_stacks(const Snapshot& job) {
  std::map<std::tuple<std::string, std::vector<StackFrame>, std::vector<StackFrame>>, std::vector<int>> alike;
  for (const RankState& state : job) {
    const std::string why_none = why_no_stack(state);
    const SelfReport& said = why_none.empty() ? state.said : SelfReport();
    alike[{why_none, said.stack, said.loader.stack}].push_back(state.rank);
  }
  std::vector<StackGroup> groups;
  groups.reserve(alike.size());
  for (auto& [key, ranks] : alike)
    groups.push_back({std::move(ranks), std::get<1>(key), std::get<0>(key), std::get<2>(key)});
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

nlohmann::json frames_json(const std::vector<StackFrame>& stack) {
  nlohmann::json frames = nlohmann::json::array();
  for (const StackFrame& frame : stack) {
    frames.push_back({{"function", frame.function}, {"file", frame.file}});
    is_native(frame) ? frames.back()["offset"] = frame.offset : frames.back()["line"] = frame.line;
    if (!frame.source.empty()) frames.back().update({{"source_file", frame.source}, {"source_line", frame.line}});
  }
  return frames;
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
    } else if (depth == 0 && (name == "operator" || name.ends_with("::operator"))) {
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

std::map<std::uint64_t, std::vector<SourceLine>> read_source_lines(std::string_view output) {
  constexpr std::size_t inlined_limit = 32;
  std::map<std::uint64_t, std::vector<SourceLine>> lines;
  std::vector<SourceLine>* current = nullptr;
  std::optional<std::string_view> function;
  for (std::size_t end = 0; (end = output.find('\n')) != std::string_view::npos; output.remove_prefix(end + 1)) {
    const std::string_view line = output.substr(0, end);
    if (std::uint64_t offset = 0; !function && line.starts_with("0x")) {
      std::from_chars(line.data() + 2, line.data() + line.size(), offset, 16);
      current = &lines[offset];
    } else if (!function) {
      function = line;
    } else {
      // The user's own functions are the outer ones.
      if (current && current->size() == inlined_limit) current->erase(current->begin());
      if (current) current->push_back(read_source_line(*function, line));
      function.reset();
    }
  }
  return lines;
}

void add_native_frame(StackFrame frame, const std::vector<SourceLine>& lines, std::vector<StackFrame>& stack) {
  constexpr std::size_t frames_limit = 192;  // beyond which inlined functions are left out
  for (const SourceLine& each : lines) {
    if (each.line <= 0) continue;
    if (&each != &lines.back()) {
      if (stack.size() < frames_limit) stack.push_back({each.function, frame.file, each.line, frame.offset, each.file});
      continue;
    }
    // The symbol table has the fuller name.
    if (frame.function.empty()) frame.function = each.function;
    frame.line = each.line;
    frame.source = each.file;
  }
  stack.push_back(std::move(frame));
}

bool is_library_file(std::string_view path) {
  return std::ranges::any_of(library_files, [&](const char* name) { return base_name(path).starts_with(name); });
}

std::string place_in(const std::vector<StackFrame>& stack) {
  if (stack.empty()) return "";
  const auto own = std::ranges::find_if_not(stack, is_library);
  const StackFrame& frame = own == stack.end() ? stack.front() : *own;
  return frame_text(frame, base_name(file_shown(frame)));
}

std::vector<std::string> inner_frames(const std::vector<StackFrame>& stack) {
  constexpr std::size_t frames_shown = 12;
  std::vector<std::string> lines;
  for (const StackFrame& frame : stack) {
    if (lines.size() < frames_shown) lines.push_back(frame_text(frame, frame.file));
  }
  return lines;
}

std::string stacks_text(const Snapshot& job) {
  std::string text;
  for (const StackGroup& group : group_stacks(job)) {
    text += fmt::format("{}{}{}:\n", text.empty() ? "" : "\n", rank_list(group.ranks), hosts_of(job, group.ranks));
    if (!group.why_none.empty()) text += fmt::format("    no stack: {}\n", group.why_none);
    for (const StackFrame& frame : group.stack) text += fmt::format("    {}\n", frame_text(frame, file_shown(frame)));
    if (!group.loader_stack.empty()) text += "  the DataLoader's worker that owes the next batch:\n";
    for (const StackFrame& frame : group.loader_stack) text += fmt::format("    {}\n", frame_text(frame, frame.file));
  }
  return text;
}

nlohmann::json stacks_json(const Snapshot& job) {
  nlohmann::json groups = nlohmann::json::array();
  for (const StackGroup& group : group_stacks(job)) {
    groups.push_back({{"ranks", group.ranks}, {"frames", frames_json(group.stack)}});
    if (!group.loader_stack.empty()) groups.back()["loader_frames"] = frames_json(group.loader_stack);
    if (!group.why_none.empty()) groups.back()["obstacle"] = group.why_none;
  }
  return groups;
}

}  // namespace idistrun::diagnosis
