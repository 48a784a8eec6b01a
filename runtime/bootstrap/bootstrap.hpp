// The store through which a job's ranks find each other.
// Keys have the prefixes that torch.distributed uses, so that Python ranks can be members of the same groups.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "runtime/backends/c10d_fwd.hpp"
#include "runtime/bootstrap/network.hpp"
#include "runtime/bootstrap/placement.hpp"

namespace idist::detail {

class StoreFile;

class Bootstrap {
 public:
  // Opens the store, and calls `connect`, which waits for all ranks. They must agree on `backend`.
  Bootstrap(const BootstrapMethod& method, const Placement& placement, const std::string& backend,
            std::chrono::milliseconds timeout, const std::function<void(const Bootstrap&)>& connect);
  // For the members of a process group that the caller made, under a prefix in its store.
  Bootstrap(c10d::Store& store, const Placement& placement);

  // Whether some ranks joined through torch.distributed.
  bool has_foreign_ranks() const { return has_foreign_ranks_; }
  const Network& network() const { return network_; }

  // Groups are numbered in the order of their making, from 0 for the whole job. Each backend adds a `prefix`.
  c10::intrusive_ptr<c10d::Store> store_for(int group, const std::string& prefix = "") const;

  // Rank 0 frees the port or removes the file.
  void close();

 private:
  void open_store(const BootstrapMethod& method, const Placement& placement);
  void claim_rank(const BootstrapMethod& method, const Placement& placement, const std::string& backend);
  std::string missing_ranks(int size) const;

  int rank_;
  std::chrono::milliseconds timeout_{};
  Network network_;
  std::shared_ptr<c10d::Store> server_;
  std::shared_ptr<c10d::Store> store_;
  StoreFile* file_ = nullptr;  // store_, if it is one.
  std::string session_;
  std::string prefix_;
  bool has_foreign_ranks_ = false;
};

}  // namespace idist::detail
