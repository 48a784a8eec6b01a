// Splits the command line into options, PROGRAM and its arguments, by torchrun's rules.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/settings.hpp"

namespace idistrun::cli {

struct CommandLine {
  std::string launcher;  // as it was invoked
  Settings settings;
  std::vector<std::string> options;  // each as --name, --no-name or --name=value
  std::optional<std::string> program;
  std::vector<std::string> arguments;
};

// `words` starts with the launcher's own name. Throws UsageError.
CommandLine parse_command_line(const std::vector<std::string>& words);

// Every option under its heading, for --help.
std::string describe_options();

}  // namespace idistrun::cli
