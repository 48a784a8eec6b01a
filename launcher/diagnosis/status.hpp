// What --status shows.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "launcher/diagnosis/rank_state.hpp"

namespace idistrun::diagnosis {

// A table with a line for each rank, and under it the rank that the others wait for most.
std::string status_text(const Snapshot& job);

// An object with `ranks` and `most_awaited`, as docs/reference/hangs.md describes them.
nlohmann::json status_json(const Snapshot& job);

}  // namespace idistrun::diagnosis
