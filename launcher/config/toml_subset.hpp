// toml++ 3.3 has undefined behaviour on some malformed files: in table headers, inline tables and times, and wherever
// it asks whether a letter beyond ASCII is white space. No option needs any of those, so they are refused before it
// runs.
#pragma once

#include <string>
#include <string_view>

namespace idistrun::config {

// Both throw UsageError. `path` is for messages only.
void require_toml_subset(std::string_view text, const std::string& path);
[[noreturn]] void reject_toml(const std::string& path, std::size_t line, std::string_view reason);

}  // namespace idistrun::config
