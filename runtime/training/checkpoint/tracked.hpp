// Taking the state out of the objects that a Checkpoint tracks, and putting it back.
#pragma once

#include <idist/training/checkpoint.hpp>
#include <map>
#include <string>

#include "runtime/training/checkpoint/archive.hpp"

namespace idist::detail {

using TrackedObjects = std::map<std::string, Tracked>;

// Collective, since a state() may be. The result is complete on the group's first rank only.
SavedState capture(const TrackedObjects& objects, const Group& group);
// Complete on every rank, with this rank's generators only, and no tensor copied. `replicas` are the addresses of
// tensors that all ranks have, to which it adds what optimizers keep for those.
SavedState capture_own(const TrackedObjects& objects, std::unordered_set<const void*>& replicas);

// Also sets this rank's `generators`. If it throws, they and all objects have the state that they had before.
void restore(const TrackedObjects& objects, const SavedState& saved, const std::vector<at::Tensor>& generators);

}  // namespace idist::detail
