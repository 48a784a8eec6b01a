// Files of options: TOML for --config, with option names as keys, and horovodrun's YAML for --config-file.
// docs/reference/input-files.md describes both.
#pragma once

#include <string>
#include <string_view>

#include "launcher/cli/settings.hpp"

namespace idistrun::config {

inline constexpr std::size_t config_size_limit = std::size_t{1} << 20;

// `path` is for messages only.
cli::Settings parse_config(std::string_view bytes, const std::string& path);
cli::Settings parse_horovod_config(std::string_view bytes, const std::string& path);

// What horovodrun's options that only set a variable add to the workers' environment.
cli::Environment horovod_tuning(const cli::Settings& settings);

}  // namespace idistrun::config
