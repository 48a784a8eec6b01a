// What one node has of a commit.
#pragma once

#include <map>

#include "launcher/state/memory.hpp"
#include "launcher/state/messages.hpp"

namespace idistrun::state {

struct Commit {
  CommitFacts facts;
  std::map<std::int64_t, Part> parts;
  // This node has voted for it, and node 0 has not answered. Another node may have heard that it counts.
  bool is_undecided = false;
};

}  // namespace idistrun::state
