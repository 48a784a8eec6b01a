// What --status and --stacks ask, and what they are told. The answer is a JSON object, up to the end of the stream.
// It has `job`. An agent adds the `ranks`; a remote launcher has a node's `summary` of them, which is far smaller, or
// an `error`. All launchers of a job that a remote launcher has started have the same `remote_job`.
#pragma once

#include <chrono>
#include <nlohmann/json_fwd.hpp>

#include "launcher/diagnosis/rank_state.hpp"
#include "launcher/job/worker.hpp"

namespace idistrun::inspect {

// The one byte that is sent.
enum class StatusRequest : char { about = 'A', ranks = 'R', stacks = 'S' };

// The `job` of an answer. Its pid is that of our guardian.
nlohmann::json describe_job(const job::JobSpec& spec, const job::RankAssignment& assignment,
                            std::chrono::steady_clock::time_point began);

// All that can be printed of the ranks: as `text`, and as the `fields` of --json.
nlohmann::json summarize(const diagnosis::Snapshot& job, bool stacks);

}  // namespace idistrun::inspect
