// What a backend declares about itself, beside being a c10d::Backend. The rest of the library asks this, and never a
// backend's name, and makes up for whatever is missing. The defaults are safe for a backend that we do not know.
// One that also has a blocking path for host memory, and compares the ranks' calls itself, implements DirectPath.
#pragma once

#include <c10/core/DeviceType.h>

#include <optional>
#include <string>

namespace idist::detail {

struct Capabilities {
  std::string name;
  // Where the tensors that it moves are.
  c10::DeviceType device = c10::kCPU;
  // Tensors that its c10d methods also take, by copying them through host memory.
  std::optional<c10::DeviceType> staged_device;

  bool has_reduce_scatter = false;
  bool has_bitwise_ops = true;
  bool averages_floats = false;
  // Whether reduce() may use the tensor as scratch space on ranks other than the root.
  bool overwrites_inputs = true;
  // Whether it needs shutdown() at an orderly end, and abort() at any other.
  bool needs_shutdown = false;
  // Whether a thread that waits for a Work can be woken: through the future of a collective, or abort() of a message.
  bool can_interrupt_waits = false;
  // Whether recv() throws at once if that peer's process has ended, and its Work may be dropped if not.
  bool reports_closed_peers = false;
};

}  // namespace idist::detail
