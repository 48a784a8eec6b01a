// The shm backend as a Python module. idistrun/_native.py builds it against the user's torch.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/backends/cpu/backend.hpp"
#include "runtime/backends/cpu/shm/allocator.hpp"
#include "runtime/backends/gloo/gloo.hpp"

namespace {

namespace shm = idist::detail::shm;
using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

BackendPointer connect_backend(const BackendPointer& gloo, const std::vector<int>& ranks,
                               const shm::ConnectGloo& connect_leaders, std::chrono::milliseconds timeout) {
  const pybind11::gil_scoped_release while_waiting;
  return shm::connect(idist::detail::to_shared(gloo), ranks, connect_leaders, timeout).first;
}

}  // namespace

PYBIND11_MODULE(idistrun_shm, module) {
  module.def("connect", connect_backend);
  module.def("move_in", shm::move_in);
  module.def("holds", shm::holds);
}
