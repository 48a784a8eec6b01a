#pragma once

#include <string>

#include "launcher/job/spec.hpp"

namespace idistrun::job {

// What --dry-run prints: this node's workers, as they would start if every node were like it.
std::string describe_job(const JobSpec& spec);

}  // namespace idistrun::job
