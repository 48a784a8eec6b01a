// Checkpoints as files: their names, and writing and reading them so that damage never goes unseen.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace idist::detail {

struct CheckpointFile {
  std::filesystem::path path;
  std::int64_t step;
  std::optional<double> score;
};

std::string checkpoint_name(const std::string& prefix, std::int64_t step, std::optional<double> score);

// Those with a score from the highest, or those without one from the latest. Empty if there is no such directory.
std::vector<CheckpointFile> list_checkpoints(const std::filesystem::path& directory, const std::string& prefix,
                                             bool scored);

// What writers that were killed have left.
std::vector<std::filesystem::path> list_partial_files(const std::filesystem::path& directory,
                                                      const std::string& prefix);

using ByteSink = std::function<void(std::string_view)>;

// `fill` writes a ZIP archive without a comment, and its checksum becomes the comment. Either the whole file reaches
// the disk under `path`, or CheckpointError is thrown and `path` is as it was. The sink itself never throws.
void write_sealed(const std::filesystem::path& path, const std::function<void(const ByteSink&)>& fill);

// Returns nothing if the checksum is missing or wrong, and throws CheckpointError if the file cannot be read.
std::optional<std::string> read_sealed(const std::filesystem::path& path);

}  // namespace idist::detail
