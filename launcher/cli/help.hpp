// The table of options as people read it.
#pragma once

#include <string>
#include <string_view>

namespace idistrun::cli {

std::string help_text();

// In roff, for man.
std::string manual_page(std::string_view version);

}  // namespace idistrun::cli
