#pragma once

namespace idistrun::agent {

// The way in for a launcher that a remote launcher has started. Returns the job's exit code. Forks, so no thread may
// exist. A `copy` was sent to this host for the one job, and removes itself at once.
int serve_request(bool copy);

}  // namespace idistrun::agent
