// A command line that asks about a running job, in place of starting one.
#pragma once

#include <optional>
#include <string>

#include "launcher/cli/command_line.hpp"

namespace idistrun::cli {

struct StatusQuery {
  bool stacks = false;
  bool watches = false;
  bool as_json = false;
  std::optional<std::string> job;
};

// Nothing without --status or --stacks. Throws UsageError.
std::optional<StatusQuery> plan_status(const CommandLine& line);

}  // namespace idistrun::cli
