// Reads the files that people write by hand, however their editor saved them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/job/settings.hpp"

namespace idistrun::job {

inline constexpr std::size_t text_file_limit = std::size_t{4} << 20;

// From UTF-8 or UTF-16, with any line ends, to UTF-8 with \n and no byte order mark. `path` is for messages only.
std::string decode_text(std::string_view bytes, const std::string& path);

// The trimmed lines that are neither blank nor a # comment, each with PATH:NUMBER: as its origin.
std::vector<Setting> content_lines(std::string_view bytes, const std::string& path);

}  // namespace idistrun::job
