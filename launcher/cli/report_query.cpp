#include "launcher/cli/report_query.hpp"

namespace idistrun::cli {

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
