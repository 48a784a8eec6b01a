// The exception of Checkpoint.
#pragma once

#include <idist/error.hpp>

#pragma GCC visibility push(default)
namespace idist {

/// A checkpoint cannot be written, is damaged, or does not fit what is tracked.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

}  // namespace idist
#pragma GCC visibility pop
