// How rank 0 tells the others where it serves the store, under launchers that name no meeting point:
//   srun                   through a beacon on a port that follows from the step
//   horovodrun             through its key-value store
//   mpirun, one node       through a file in a private temporary folder
//   mpirun, several nodes  through MPI, or through a file in the working directory if the build has another MPI
#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include "runtime/bootstrap/beacon.hpp"
#include "runtime/bootstrap/placement.hpp"

namespace idist::detail {

// Rank 0 keeps it until every rank has joined.
class Announcement {
 public:
  Announcement(const Placement& placement, std::chrono::milliseconds timeout);
  Announcement(const Announcement&) = delete;
  Announcement& operator=(const Announcement&) = delete;
  ~Announcement();

  // Returns the `endpoint` of rank 0.
  Endpoint share(const Endpoint& endpoint);
  const std::string& medium() const { return medium_; }

 private:
  std::optional<std::string> through_beacon(const Endpoint& endpoint);
  std::string through_mpi(const std::string& text) const;
  std::optional<std::string> through_file(const std::string& text);
  std::optional<std::string> through_horovod(const std::string& text) const;

  Placement placement_;
  std::chrono::milliseconds timeout_;
  std::string medium_;
  std::filesystem::path file_;
  bool wrote_file_ = false;
  std::string horovod_key_;
  std::string beacon_name_;
  std::optional<Beacon> beacon_;
};

}  // namespace idist::detail
