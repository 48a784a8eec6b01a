// What one node has of a commit.
#pragma once

#include <map>

#include "launcher/state/memory.hpp"
#include "launcher/state/messages.hpp"

namespace idistrun::state {

struct Commit {
  CommitFacts facts;
  std::map<std::int64_t, Part> parts;
};

}  // namespace idistrun::state
