// From the name of a backend to what will carry the job's data, or to the reason why it cannot.
#pragma once

#include <string>
#include <string_view>

#include "runtime/backends/mpi/module.hpp"
#include "runtime/bootstrap/placement.hpp"

namespace idist::detail {

enum class Transport { None, Gloo, Shm, Nccl, Mpi };

struct BackendChoice {
  std::string name = "serial";
  Transport transport = Transport::None;
  // Shared memory was not asked for by name, so Gloo stands in where some rank cannot take part in it.
  bool may_use_gloo = false;

  void use_gloo() { *this = {name == "shm" ? "gloo" : name, Transport::Gloo}; }
};

// Throws Error if the backend is unknown, or cannot run here.
BackendChoice choose_backend(std::string_view asked, int world_size);

// Whether the MPI of this build can join jobs of that launcher.
bool mpi_fits(Launcher launcher);

// Starts MPI. Throws Error unless its world is the job that `placement` describes.
MpiWorld join_mpi(const Placement& placement);

}  // namespace idist::detail
