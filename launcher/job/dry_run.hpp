#pragma once

#include <string>

#include "launcher/job/front_spec.hpp"

namespace idistrun::job {

// What --dry-run prints: this node's workers, as they would start if every node were like it.
std::string describe_job(const JobSpec& spec);

// The same for every node, as far as the front knows them.
std::string describe_job(const FrontSpec& spec);

}  // namespace idistrun::job
