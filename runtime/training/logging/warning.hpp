// The library's warnings.
#pragma once

#include <cstdio>
#include <string>

namespace idist::detail {

// One write, so that lines of different ranks do not mix.
inline void warn(const std::string& text) { std::fputs(("idist: warning: " + text + "\n").c_str(), stderr); }

}  // namespace idist::detail
