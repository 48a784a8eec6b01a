#pragma once

#include "launcher/job/machine.hpp"

namespace idistrun::agent {

// The real one, for planning a job. Asking for its GPUs forks, so no thread may exist by then.
job::Machine this_machine();

}  // namespace idistrun::agent
