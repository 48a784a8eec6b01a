// The library's warnings. They go to the spdlog logger named "idist", which by default writes each to standard error
// in one write, so that the lines of different ranks do not mix.
#pragma once

#include <string>

#pragma GCC visibility push(default)
namespace idist::detail {

// Prints "idist: TEXT".
void notify(const std::string& text);
// Prints "idist: warning: TEXT".
inline void warn(const std::string& text) { notify("warning: " + text); }

}  // namespace idist::detail
#pragma GCC visibility pop
