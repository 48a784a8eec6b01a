#pragma once

#include <string>

#include "launcher/cli/settings.hpp"

namespace idistrun::cli {

// A script that makes the named shell complete our options.
std::string completion_script(const Setting& shell);

}  // namespace idistrun::cli
