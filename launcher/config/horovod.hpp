// horovodrun's options that only set a variable, and its YAML file of them.
#pragma once

#include <string>
#include <string_view>

#include "launcher/cli/settings.hpp"

namespace idistrun::config {

cli::Environment horovod_tuning(const cli::Settings& settings);

// `path` is for messages only.
cli::Settings parse_horovod_config(std::string_view bytes, const std::string& path);

}  // namespace idistrun::config
