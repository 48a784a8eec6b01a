// From the name of a backend to what will carry the job's data, or to the reason why it cannot.
#pragma once

#include <string>
#include <string_view>

#include "runtime/backends/mpi/module.hpp"
#include "runtime/core/placement.hpp"

namespace idist::detail {

enum class Transport { None, Gloo, Nccl, Mpi };

struct BackendChoice {
  std::string name = "serial";
  Transport transport = Transport::None;
};

// Throws Error if the backend is unknown, or cannot run here.
BackendChoice choose_backend(std::string_view asked, int world_size);

// Whether the MPI of this build can join jobs of that launcher.
bool mpi_fits(Launcher launcher);

// Starts MPI. Throws Error unless its world is the job that `placement` describes.
MpiWorld join_mpi(const Placement& placement);

}  // namespace idist::detail
