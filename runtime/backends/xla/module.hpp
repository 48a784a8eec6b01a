// The XLA device is a module of its own, libidist_xla.so, that is loaded on demand. torch_xla is published only as a
// Python package, so the module starts an interpreter, which a job on another backend has no use for.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/core/Device.h>

#include <cstdint>

namespace idist::detail {

// All of these throw Error, with Python's own text.
struct XlaModule {
  // Imports torch_xla, which takes no device yet.
  void (*import_package)();
  // Takes this rank's device among those of the node. A process keeps the first that it took.
  c10::Device (*take_device)(int local_rank, int local_size);
  // Has the device run what has been recorded, and does not wait for it.
  void (*mark_step)();
  // The device has no at::Generator. This number decides all its later draws.
  std::uint64_t (*random_state)();
  void (*set_random_state)(std::uint64_t state);
  // As in gradient_copy.hpp. Moving a module does it too.
  void (*copy_gradients_of)(const at::TensorBase& leaf);
};

// Throws Error, which says what to install, if the build has no torch_xla or it cannot be loaded here.
const XlaModule& xla_module();

}  // namespace idist::detail

extern "C" [[gnu::visibility("default")]] const idist::detail::XlaModule idist_xla_module;
