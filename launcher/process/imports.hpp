#pragma once

#include <string>
#include <vector>

namespace idistrun::process {

// The libraries and dynamic symbols that a 64-bit ELF program names. None if it is no such thing, or cannot be read.
std::vector<std::string> imported_names(const std::string& path);

}  // namespace idistrun::process
