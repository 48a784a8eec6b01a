// --status and --stacks: finds this user's jobs on this machine, and shows what the chosen one's launcher answers.
#pragma once

#include <functional>
#include <string>

#include "launcher/cli/queries.hpp"

namespace idistrun::inspect {

// Throws UsageError if the query names no single job, and std::runtime_error if that does not answer.
void show_status(const cli::StatusQuery& query, const std::function<void(const std::string&)>& print);

}  // namespace idistrun::inspect
