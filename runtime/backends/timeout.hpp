// What our own backends throw when a peer does not answer in time. It needs no LibTorch.
#pragma once

#include <stdexcept>

namespace idist::detail {

class [[gnu::visibility("default")]] Timeout : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace idist::detail
