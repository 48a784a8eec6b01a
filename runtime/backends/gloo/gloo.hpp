// LibTorch's Gloo backend.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "runtime/backends/capabilities.hpp"

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace idist::detail {

inline const Capabilities gloo_capabilities{.name = "gloo", .staged_device = c10::kCUDA, .can_interrupt_waits = true};

// An intrusive_ptr can only be copied where its type is complete.
template <class T>
std::shared_ptr<T> to_shared(c10::intrusive_ptr<T> pointer) {
  T* target = pointer.get();
  return {target, [owner = std::move(pointer)](T*) {}};
}

// Where Gloo listens: on each of `interfaces` if there are any, else at `address`.
struct GlooNetwork {
  std::vector<std::string> interfaces;
  std::string address;
};

// Returns once this rank is connected to all the others.
c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                            const GlooNetwork& network, std::chrono::milliseconds timeout);

}  // namespace idist::detail
