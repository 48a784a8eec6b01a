// How a node learns whether its --events file is also the remote launcher's, as on a shared file system. The remote
// launcher keeps an empty file beside the log, and a node that cannot see it sends up a copy of each line.
#pragma once

#include <filesystem>
#include <string>

namespace idistrun::events {

// `mark` is the job's, from control::make_mark. Empty if the log's folder cannot be found.
inline std::filesystem::path log_marker(const std::string& log, const std::string& mark) {
  std::error_code error;
  const std::filesystem::path real = std::filesystem::weakly_canonical(std::filesystem::absolute(log, error), error);
  return error ? std::filesystem::path() : real.parent_path() / (".idistrun-" + mark.substr(1));
}

// Not of what goes to a stream, such as /dev/stdout, which reaches the remote launcher by itself.
inline bool needs_copy_of(const std::string& log, const std::string& mark) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(log, ignored) && !std::filesystem::exists(log_marker(log, mark), ignored);
}

}  // namespace idistrun::events
