// The table of options as people and shells read it.
#pragma once

#include <string>
#include <string_view>

namespace idistrun::cli {

std::string help_text();

// In roff, for man.
std::string manual_page(std::string_view version);

// For bash, zsh, fish or tcsh.
std::string completion_script(std::string_view shell);

}  // namespace idistrun::cli
