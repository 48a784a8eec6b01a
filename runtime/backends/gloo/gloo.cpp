// The only file that sees the stand-in headers under names/. It must make no use of a Gloo type; a test checks its
// symbols.
#include "runtime/backends/gloo/gloo.hpp"

#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

namespace idist::detail {

BackendPointer make_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, const Network& network,
                         std::chrono::milliseconds timeout) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(timeout);
  for (const std::string& name : network.interfaces) options->devices.push_back(Gloo::createDeviceForInterface(name));
  if (options->devices.empty()) options->devices.push_back(Gloo::createDeviceForHostname(network.address));
  options->threads = 2 * static_cast<int>(options->devices.size());
  return c10::make_intrusive<Gloo>(store, rank, size, options);
}

}  // namespace idist::detail
