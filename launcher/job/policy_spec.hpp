// What a job does about failures, and where it tells of its health.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "launcher/cli/text.hpp"

namespace idistrun::job {

// A line for `sh -c`.
struct UserCommand {
  std::string option;  // that has given it, with its dashes
  std::string line;
  cli::Duration timeout{};
};

struct PolicySpec {
  cli::Duration longest_restart_pause{};
  int same_failure_limit = 0;
  std::set<int> fatal_codes;
  std::optional<UserCommand> health_check;
  std::optional<UserCommand> on_failure;
};

struct HealthPortSpec {
  std::string address;  // empty for all
  int port = 0;
  std::string origin;  // the option or variable
};

}  // namespace idistrun::job
