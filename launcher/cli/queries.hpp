// Command lines that ask about a job and start none. Both functions throw UsageError.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/command_line.hpp"

namespace idistrun::cli {

struct StatusQuery {
  bool stacks = false;
  bool watches = false;
  bool as_json = false;
  std::optional<std::string> job;
};

// Nothing without --status or --stacks.
std::optional<StatusQuery> plan_status(const CommandLine& line);

// The paths of the event logs; none without --report.
std::vector<std::string> plan_report(const CommandLine& line);

}  // namespace idistrun::cli
