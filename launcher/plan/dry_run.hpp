// What --dry-run prints.
#pragma once

#include <string>

#include "launcher/job/remote_spec.hpp"

namespace idistrun::plan {

// This node's workers, as they would start if every node were like it.
std::string describe_job(const job::JobSpec& spec);

// The same for every node, as far as the remote launcher knows them.
std::string describe_job(const job::RemoteSpec& spec);

}  // namespace idistrun::plan
