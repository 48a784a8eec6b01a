#include "launcher/cli/queries.hpp"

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

std::vector<std::string> plan_report(const CommandLine& line) {
  std::vector<std::string> paths;
  for (const Setting& path : line.settings.all("report")) paths.push_back(path.value);
  if (paths.empty()) return paths;
  // Further logs stand where PROGRAM and its arguments would.
  if (line.program) paths.push_back(*line.program);
  paths.insert(paths.end(), line.arguments.begin(), line.arguments.end());
  const auto reject = [](const std::string& option) {
    throw UsageError(option.substr(0, option.find('=')) +
                     " does not go with --report; run the job with --events FILE, and then idistrun --report FILE > "
                     "page.html");
  };
  for (const std::string& option : line.options) {
    if (!option.starts_with("--report=")) reject(option);
  }
  for (const std::string& word : line.arguments) {
    if (word.size() > 1 && word.starts_with('-')) reject(word);
  }
  return paths;
}

}  // namespace idistrun::cli
