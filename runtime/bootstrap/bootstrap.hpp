// The store through which a job's ranks find each other, and the channels made through it.
// Keys have the prefixes that torch.distributed uses, so that Python ranks can be members of the same groups.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "runtime/backends/cpu/backend.hpp"
#include "runtime/backends/nccl/nccl.hpp"
#include "runtime/bootstrap/network.hpp"
#include "runtime/bootstrap/placement.hpp"
#include "runtime/collectives/channel.hpp"

namespace idist::detail {

class StoreFile;

class Bootstrap {
 public:
  // Connects all ranks by Gloo, into `world`. They must agree on `backend`.
  Bootstrap(const BootstrapMethod& point, const Placement& placement, const std::string& backend,
            std::chrono::milliseconds timeout, Channels& world);
  // For the members of a process group that the caller made, in a corner of its store.
  Bootstrap(c10d::Store& store, int rank, bool is_one_node, std::chrono::milliseconds timeout);

  // Whether some ranks joined through torch.distributed.
  bool has_foreign_ranks() const { return has_foreign_ranks_; }

  // Groups are numbered in the order of their making, from 0 for the whole job.
  std::shared_ptr<c10d::Store> store_for(int group) const;
  Channels connect_gloo(int group, int rank, int size) const;
  shm::Connection connect_shm(int group, const Channel& gloo, const std::vector<int>& ranks) const;
  Channel connect_nccl(int group, const NcclGroup& members) const;

  // Rank 0 frees the port or removes the file.
  void dissolve();

 private:
  void open_store(const BootstrapMethod& point, const Placement& placement);
  void take_seat(const BootstrapMethod& point, const Placement& placement, const std::string& backend);
  std::string absentees(int size) const;
  c10::intrusive_ptr<c10d::Store> store_of(int group) const;

  int rank_;
  std::chrono::milliseconds timeout_;
  GlooNetwork network_;
  std::shared_ptr<c10d::Store> server_;
  std::shared_ptr<c10d::Store> store_;
  StoreFile* file_ = nullptr;  // store_, if it is one.
  std::string session_;
  std::string prefix_;
  bool has_foreign_ranks_ = false;
};

}  // namespace idist::detail
