// The shm backend as a Python module. idistrun/_native.py builds it against the user's torch.
#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <torch/csrc/utils/pybind.h>

#include <idist/shared_memory.hpp>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/backends/cpu/backend.hpp"

namespace {

using namespace idist::detail;

BackendPointer connect_backend(const BackendPointer& gloo, const std::vector<int>& ranks,
                               const std::function<BackendPointer(int, int)>& make_gloo,
                               std::chrono::milliseconds timeout) {
  const pybind11::gil_scoped_release while_waiting;
  const auto connect_leaders = [&](int rank, int size) { return to_shared(make_gloo(rank, size)); };
  return shm::connect(to_shared(gloo), ranks, connect_leaders, timeout).first;
}

}  // namespace

PYBIND11_MODULE(idistrun_shm, module) {
  module.def("connect", connect_backend);
  module.def("move_in", idist::move_to_shared_memory);
  module.def("holds", idist::is_in_shared_memory);
}
