// Noticing what was set up for a process alone, although that is one of several ranks.
#pragma once

#include <idist/context.hpp>
#include <idist/error.hpp>
#include <string>

#include "runtime/collectives/extension.hpp"

namespace idist::detail {

// Called by what divides work among the ranks. Returns whether there is a context.
inline bool check_joined(const char* call) {
  if (is_initialized()) return true;
  if (const int ranks = size_of_unjoined_job(); ranks > 1) {
    throw Error(c10::str(call, " was called by one of ", ranks, " ranks that have not joined their job, so each would ",
                         "work alone; call it inside idist::Parallel().run(...), or after idist::initialize()"));
  }
  return false;
}

// Called when the result of `call` is used.
inline void check_made_in_job(bool was_made_in_job, const char* call) {
  if (was_made_in_job || get_world_size() == 1) return;
  throw Error(c10::str(call, " was called before this rank joined its job, so its result knows nothing of the other ",
                       "ranks; call it inside idist::Parallel().run(...), or after idist::initialize()"));
}

inline bool have_same_ranks(const Group& left, const Group& right) { return left.ranks() == right.ranks(); }

}  // namespace idist::detail
