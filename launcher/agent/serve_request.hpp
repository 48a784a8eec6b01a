// The entry point of a launcher that a remote launcher has started: it reads its request from stdin, and runs that.
#pragma once

namespace idistrun::agent {

// Returns the job's exit code. Forks, so no thread may exist. A `copy` was sent to this host for the one job, and
// removes itself at once.
int serve_request(bool copy);

}  // namespace idistrun::agent
