// Completion scripts for shells, made from the table of options.
#pragma once

#include <string>
#include <string_view>

namespace idistrun::cli {

// For bash, zsh, fish or tcsh.
std::string completion_script(std::string_view shell);

}  // namespace idistrun::cli
