// Taking the state out of the objects that a Checkpoint tracks, and putting it back.
#pragma once

#include <idist/training/checkpoint.hpp>
#include <map>
#include <string>

#include "runtime/training/checkpoint/archive.hpp"

namespace idist::detail {

using TrackedObjects = std::map<std::string, Tracked>;

// Collective, since a state() may be. The result is complete on the group's first rank only.
Snapshot capture(const TrackedObjects& objects, const Group& group);

// Checks the names and shapes of all tensors before it changes anything.
void restore(const TrackedObjects& objects, const Snapshot& snapshot);

}  // namespace idist::detail
