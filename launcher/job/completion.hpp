#pragma once

#include <string>

#include "launcher/job/settings.hpp"

namespace idistrun::job {

// A script that makes the named shell complete our options.
std::string completion_script(const Setting& shell);

}  // namespace idistrun::job
