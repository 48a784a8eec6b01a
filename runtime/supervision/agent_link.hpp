// This process's connection to the idistrun that started it. It is made as the library loads, so that a rank can be
// found even if it never calls initialize(), and it needs no thread and keeps no descriptor.
#pragma once

#include "runtime/base/progress_page.hpp"

namespace idist::detail {

// Null under other launchers, and in a forked child, which must not speak for its parent.
progress::Page* progress_page();

}  // namespace idist::detail
