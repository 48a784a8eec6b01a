// This process's connection to the idistrun that started it. It is made as the library loads, so that a rank can be
// found even if it never calls initialize(), and it needs no thread and keeps no descriptor.
#pragma once

#include "runtime/base/descriptor.hpp"
#include "runtime/base/progress_page.hpp"

namespace idist::detail {

// Null under other launchers, and in a forked child, which must not speak for its parent.
progress::Page* progress_page();
// A forked child's work is its parent's progress too.
void count_progress();

// New memory of that size, which the agent has been sent. Null if there is no agent. With `awaits_answer` it knows
// whose that is, however soon this process ends.
void* share_with_agent(char greeting, std::size_t size, bool awaits_answer);

#pragma GCC visibility push(default)
// The first byte that is sent says what for. Empty if there is no agent.
Descriptor call_agent();
// As heartbeat(step), but silence does not become a hang.
void note_step(std::int64_t step);
#pragma GCC visibility pop

}  // namespace idist::detail
