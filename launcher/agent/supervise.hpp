// The way in for a program: run this node's part of a job, or be the front of a whole one.
#pragma once

#include <string_view>

#include "launcher/job/front_spec.hpp"

namespace idistrun::agent {

// Both return the job's exit code. They fork, so no thread may exist. They throw only before anything has started.
int supervise(const job::JobSpec& spec);
int supervise(const job::FrontSpec& spec, const std::string& version);

// Names the limit to raise, where the error comes from one.
std::string explain(const std::exception& error);

// One line straight to stderr, for when no job is running.
void complain(std::string_view text);

}  // namespace idistrun::agent
