// The way in for a program: run this node's part of a job.
#pragma once

#include <string_view>

#include "launcher/job/spec.hpp"

namespace idistrun::agent {

// Returns the job's exit code. Forks, so no thread may exist. Throws job::UsageError before it starts anything.
int supervise(const job::JobSpec& spec);

// One line straight to stderr, for when no job is running.
void complain(std::string_view text);

}  // namespace idistrun::agent
