// Reads, shortens and groups workers' stacks.
#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/diagnosis/rank_state.hpp"

namespace idistrun::diagnosis {

// One line of what Python's faulthandler writes. Adds nothing for a line that is no frame.
void read_python_frame(std::string_view line, std::vector<StackFrame>& stack);

// A demangled name without its return type, template arguments and parameters.
std::string bare_name(std::string_view function);

struct SourceLine {
  std::string function;
  std::string file;
  int line = 0;  // 0 if it is not known
};

// What `addr2line -a -f -i -C` prints: for each offset, the functions that were inlined there, and last their host.
std::map<std::uint64_t, std::vector<SourceLine>> read_source_lines(std::string_view output);

// Adds a native frame to a stack: once for each of its `lines`, or as it is if there are none.
void add_native_frame(StackFrame frame, const std::vector<SourceLine>& lines, std::vector<StackFrame>& stack);

// Whether a shared object is the system's, LibTorch's or ours.
bool is_library_file(std::string_view path);

// The innermost frame of the user's own code, as in "load_batch (data.py:88)". Empty for an empty stack.
std::string place_in(const std::vector<StackFrame>& stack);

// Whether Python has ended its script, and joins its threads.
inline bool waits_for_threads(const std::vector<StackFrame>& stack) {
  return !stack.empty() && stack.back().function == "_shutdown";
}

// A line for each of the innermost frames.
std::vector<std::string> inner_frames(const std::vector<StackFrame>& stack);

// For --stacks: each distinct stack once, the rarest first.
std::string stacks_text(const Snapshot& job);
nlohmann::json stacks_json(const Snapshot& job);

}  // namespace idistrun::diagnosis
