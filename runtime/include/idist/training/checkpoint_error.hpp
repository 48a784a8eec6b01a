// The exception of Checkpoint.
#pragma once

#include <idist/error.hpp>

namespace idist {

/// A checkpoint cannot be written, is damaged, or does not fit what is tracked.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

}  // namespace idist
