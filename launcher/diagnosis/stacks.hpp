// Reads, shortens and groups workers' stacks.
#pragma once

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

// The innermost frame of the user's own code, as in "load_batch (data.py:88)". Empty for an empty stack.
std::string place_in(const std::vector<StackFrame>& stack);

// For --stacks: each distinct stack once, the rarest first.
std::string stacks_text(const Snapshot& job);
nlohmann::json stacks_json(const Snapshot& job);

}  // namespace idistrun::diagnosis
