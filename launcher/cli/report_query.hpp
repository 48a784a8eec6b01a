// A command line that asks for the page of a job's event logs, in place of starting one.
#pragma once

#include <string>
#include <vector>

#include "launcher/cli/command_line.hpp"

namespace idistrun::cli {

// The logs' paths; none without --report. Throws UsageError.
std::vector<std::string> plan_report(const CommandLine& line);

}  // namespace idistrun::cli
