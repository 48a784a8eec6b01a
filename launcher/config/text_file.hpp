// Reads the files that people write by hand. docs/reference/input-files.md describes them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/cli/settings.hpp"

namespace idistrun::config {

inline constexpr std::size_t text_file_limit = std::size_t{4} << 20;

// Text that was copied from a web page has these for blanks.
inline constexpr std::string_view no_break_space = "\xc2\xa0";

// From UTF-8, or UTF-16 with a byte order mark, to UTF-8 with \n and no mark. `path` is for messages only.
std::string decode_text(std::string_view bytes, const std::string& path);

// The trimmed lines that are neither blank nor a # comment, each with PATH:NUMBER: as its origin.
std::vector<cli::Setting> content_lines(std::string_view bytes, const std::string& path);

// Whether the text starts with a $ or a backquote that a shell would replace.
bool starts_with_expansion(std::string_view text);

// Throws UsageError for a path that was written for a shell to expand, since no shell reads a config file.
void require_literal_path(const cli::Setting& path);

}  // namespace idistrun::config
