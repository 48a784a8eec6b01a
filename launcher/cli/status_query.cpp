#include "launcher/cli/status_query.hpp"

#include <fmt/format.h>

#include <set>

namespace idistrun::cli {

std::optional<StatusQuery> plan_status(const CommandLine& line) {
  if (!line.settings.is_on("status") && !line.settings.is_on("stacks")) {
    for (const char* name : {"watch", "json"}) {
      if (line.settings.is_on(name)) throw UsageError(fmt::format("--{} goes with --status, and starts no job", name));
    }
    return std::nullopt;
  }
  // JOB stands where PROGRAM would, and options may follow it.
  std::vector<std::string> words{line.launcher};
  words.insert(words.end(), line.options.begin(), line.options.end());
  words.insert(words.end(), line.arguments.begin(), line.arguments.end());
  const CommandLine whole = parse_command_line(words);
  if (whole.program) throw UsageError(fmt::format("'{}' is one word too many: name one job", *whole.program));
  for (const std::string& option : whole.options) {
    if (std::set<std::string>{"--status", "--stacks", "--watch", "--json"}.contains(option)) continue;
    throw UsageError(option.substr(0, option.find('=')) + " is for starting a job; ask about one from another shell");
  }
  StatusQuery query{whole.settings.is_on("stacks"), whole.settings.is_on("watch"), whole.settings.is_on("json"),
                    line.program};
  if (query.stacks && whole.settings.is_on("status")) throw UsageError("give either --status or --stacks");
  if (query.stacks && query.watches) throw UsageError("--watch goes with --status, since --stacks interrupts workers");
  return query;
}

}  // namespace idistrun::cli
