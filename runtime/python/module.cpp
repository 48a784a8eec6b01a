// The shm backend as a Python module. idistrun/_native.py builds it against the user's torch.
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <idist/shared_memory.hpp>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/backends/cpu/backend.hpp"

namespace {

using namespace idist::detail;

BackendPointer connect_backend(const BackendPointer& gloo, const std::vector<int>& ranks,
                               const std::vector<std::string>& interfaces, const std::string& address,
                               std::chrono::milliseconds timeout) {
  const pybind11::gil_scoped_release while_waiting;
  return shm::connect(to_shared(gloo), ranks, {interfaces, address}, timeout).first;
}

// Each one's number, its text, when it began in nanoseconds, and whether it has ended.
auto recent_calls(const BackendPointer& backend) {
  std::vector<std::tuple<std::uint64_t, std::string, std::int64_t, bool>> calls;
  for (auto [number, call, began, has_ended] : shm::recent_calls(*backend).entries()) {
    call.op = Call::none;
    calls.emplace_back(number, describe(call), began.time_since_epoch() / std::chrono::nanoseconds(1), has_ended);
  }
  return calls;
}

}  // namespace

PYBIND11_MODULE(idistrun_shm, module) {
  module.def("connect", connect_backend);
  // For launcher/hook/recorders.py.
  module.def("counts", [](const BackendPointer& backend) { return shm::recent_calls(*backend).counts(); });
  module.def("recent_calls", recent_calls);
  module.def("messages", [](const BackendPointer& backend) { return shm::messages_under_way(*backend); });
  module.def("move_in", idist::move_to_shared_memory);
  module.def("holds", idist::is_in_shared_memory);
}
