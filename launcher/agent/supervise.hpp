// The entry points of a job: run this node's part of a job, or be the remote launcher of a whole one.
#pragma once

#include <string>

#include "launcher/job/remote_spec.hpp"

namespace idistrun::agent {

// Both return the job's exit code. They fork, so no thread may exist. They throw only before anything has started.
int supervise(const job::JobSpec& spec);
int supervise(const job::RemoteSpec& spec, const std::string& version);

}  // namespace idistrun::agent
