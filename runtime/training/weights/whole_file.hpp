// Writing a file that has its name only once it is whole and on disk.
#pragma once

#include <filesystem>
#include <functional>
#include <string_view>

namespace idist::detail {

using ByteSink = std::function<void(std::string_view)>;

// Until then it is named PATH.NUMBER with this after it.
inline constexpr std::string_view partial_extension = ".partial";

// Makes the folder of `path`, or throws CheckpointError.
void make_folder_for(const std::filesystem::path& path);

// Either all that `fill` writes reaches the disk under `path`, or CheckpointError is thrown and `path` is as it was.
// `fill` runs to its end in both cases, since the sink never throws.
void write_whole(const std::filesystem::path& path, const std::function<void(const ByteSink&)>& fill);

}  // namespace idist::detail
