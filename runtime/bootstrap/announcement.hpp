// How rank 0 tells the others where it serves the store, under launchers that name no meeting point:
//   srun                   through a beacon on a port that follows from the step
//   horovodrun             through its key-value store
//   mpirun, one node       through a file in a private temporary folder
//   mpirun, several nodes  through MPI, or through a file in the working directory if the build has another MPI
#pragma once

#include <chrono>
#include <functional>
#include <string>

#include "runtime/bootstrap/placement.hpp"

namespace idist::detail {

// Rank 0 keeps it until every rank has joined.
struct Announcement {
  static Announcement choose(const Placement& placement, std::chrono::milliseconds timeout);

  // Returns the `endpoint` of rank 0.
  Endpoint share(const Endpoint& endpoint, std::chrono::milliseconds timeout) const;

  std::string medium;
  // Rank 0 publishes its endpoint, and the others look for it once. Returns its text, which is empty until then.
  std::function<std::string(const Endpoint&)> exchange;
};

}  // namespace idist::detail
