// --config: a TOML file whose keys are option names. docs/reference/input-files.md describes it.
#pragma once

#include <string>
#include <string_view>

#include "launcher/cli/settings.hpp"

namespace idistrun::config {

inline constexpr int config_version = 1;
inline constexpr std::size_t config_size_limit = std::size_t{1} << 20;

// `path` is for messages only.
cli::Settings parse_config(std::string_view bytes, const std::string& path);

}  // namespace idistrun::config
