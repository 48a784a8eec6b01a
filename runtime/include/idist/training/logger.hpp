// A log that one rank writes for the job.
#pragma once

#include <spdlog/logger.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#pragma GCC visibility push(default)
namespace idist {

struct LoggerOptions {
  spdlog::level::level_enum level = spdlog::level::info;
  /// The rank that writes. With std::nullopt all do, and each line names its rank.
  std::optional<int> rank = 0;
  /// Appends to this file as well as to standard error.
  std::filesystem::path file;
  /// A spdlog pattern.
  std::string pattern = "%Y-%m-%d %H:%M:%S %n %^%l%$: %v";
};

/// Makes a logger that is silent on the other ranks. Call it after initialize().
std::shared_ptr<spdlog::logger> setup_logger(const std::string& name, const LoggerOptions& options = {});

}  // namespace idist
#pragma GCC visibility pop
