// A command line that asks for the page of a job's event logs, in place of starting one.
#pragma once

#include <string>
#include <vector>

#include "launcher/job/command_line.hpp"

namespace idistrun::job {

// The logs' paths; none without --report. Throws UsageError.
std::vector<std::string> plan_report(const CommandLine& line);

}  // namespace idistrun::job
