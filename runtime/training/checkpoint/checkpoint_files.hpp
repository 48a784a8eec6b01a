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

#include "runtime/training/weights/mapped_file.hpp"
#include "runtime/training/weights/whole_file.hpp"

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

// write_whole() of a ZIP archive without a comment, whose checksum becomes the comment.
void write_sealed(const std::filesystem::path& path, const std::function<void(const ByteSink&)>& fill);

// Returns nothing if the file is damaged. Throws CheckpointError if it cannot be read, or is a whole file of weights.
std::optional<MappedFile> open_sealed(const std::filesystem::path& path);

}  // namespace idist::detail
