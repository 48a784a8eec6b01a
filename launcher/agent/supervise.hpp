// The entry points of a job. All return its exit code, and all fork, so no thread may exist.
#pragma once

#include <string>

#include "launcher/job/remote_spec.hpp"

namespace idistrun::agent {

// Runs this node's part of a job, or is the remote launcher of a whole one. Throws only before anything has started.
int supervise(const job::JobSpec& spec);
int supervise(const job::RemoteSpec& spec, const std::string& version);

// For a launcher that a remote launcher has started: reads a request from stdin, and runs that. A copy was sent to this
// host for the one job, and removes itself at once.
int serve_request(bool is_copy);

}  // namespace idistrun::agent
