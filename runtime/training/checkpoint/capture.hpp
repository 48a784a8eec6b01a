// Taking the state out of tracked objects.
#pragma once

#include <unordered_set>

#include "runtime/training/checkpoint/optimizer_entry.hpp"

namespace idist::detail {

// In a vector's entry, whose other keys are the positions of its defined tensors.
inline constexpr const char* size_key = "size";

// This rank's, with its generators, and with no tensor copied. It is collective if an object's state() is. `replicas`
// are the addresses of tensors that all ranks have, to which it adds what optimizers keep for those.
SavedState capture(const TrackedObjects& objects, std::unordered_set<const void*>& replicas);

// Such as "model.head.weight".
ParameterNames parameter_names(const TrackedObjects& objects);

}  // namespace idist::detail
