// What the training library may ask of a group's backend, to choose the faster of two ways.
#pragma once

#include <c10/core/ScalarType.h>

#include <idist/group.hpp>
#include <idist/op.hpp>

#pragma GCC visibility push(default)
namespace idist::detail {

// Whether CPU tensors are reduced in one pass, with no conversion before it and no division after it.
bool reduces_natively(const Group& group, c10::ScalarType dtype, Op op);
// Whether tensors in shared memory are reduced without a copy.
bool benefits_from_shared_memory(const Group& group);

}  // namespace idist::detail
#pragma GCC visibility pop
