// horovodrun's options that only set a variable, and its YAML file of them.
#pragma once

#include <string>
#include <string_view>

#include "launcher/job/settings.hpp"

namespace idistrun::job {

Environment horovod_tuning(const Settings& settings);

// `path` is for messages only.
Settings parse_horovod_config(std::string_view bytes, const std::string& path);

}  // namespace idistrun::job
