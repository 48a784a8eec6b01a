// -x and --env-file. Values are often secrets, so no message here shows one.
#pragma once

#include <string>
#include <string_view>

#include "launcher/cli/settings.hpp"

namespace idistrun::config {

bool is_variable_name(std::string_view text);

// Lines of [export] NAME=VALUE. A name never gets another value than a shell would give it: where a shell gives it
// none, as in `A = b c`, the line is read as dotenv reads it. A bare NAME takes its value from `inherited`.
cli::Environment parse_env_file(std::string_view bytes, const std::string& path, const cli::Environment& inherited);

}  // namespace idistrun::config
