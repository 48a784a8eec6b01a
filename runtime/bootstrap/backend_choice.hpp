// The one place that lists the backends: which of them a name stands for, whether it can run here, and how each
// connects a group. Everything else knows a backend only by its Capabilities.
#pragma once

#include <idist/context.hpp>
#include <span>
#include <string>
#include <string_view>

#include "runtime/backends/mpi/module.hpp"
#include "runtime/bootstrap/bootstrap.hpp"
#include "runtime/collectives/communicator.hpp"

namespace idist::detail {

// Ranks tell each other this, since one that asked for "auto" follows one that named shm or gloo.
enum class SharedMemoryUse : std::uint8_t { Refused, Preferred, Required };

// The backends of one job.
class Backends {
 public:
  // None, for a process alone.
  Backends() = default;
  // Connects nothing yet. Throws Error if the backend is unknown, or cannot run here.
  Backends(std::string_view asked, int world_size, std::chrono::milliseconds timeout = default_timeout);

  const std::string& name() const { return name_; }
  std::string model_name() const;
  c10::Device device() const { return device_; }
  SharedMemoryUse shared_memory_use() const { return shared_memory_; }
  bool has_foreign_ranks() const { return bootstrap_ && bootstrap_->has_foreign_ranks(); }
  bool can_spawn() const { return kind_ != Kind::Mpi; }
  bool can_make_groups() const { return bootstrap_ || kind_ == Kind::Mpi; }

  // The first channels of the whole job, for initialize() and for sync(). MPI fills in the rank and the size.
  Channels join(Placement& placement, const std::string& init_method, const Variables& variables);
  Channels adopt(Channels channels, const Placement& placement);
  // Adds those that have to wait until the ranks have told each other about themselves, and selects the device.
  void complete(Communicator& world, std::span<const SharedMemoryUse> uses, const Layout& layout);
  // Those of a new group. Throws Error if this job cannot have the backend that `options` name.
  Backends for_group(const GroupOptions& options, int local_rank) const;
  // One that does not spin while it waits.
  Backends for_background() const;
  // Collective among all ranks. An MPI job opens its store only once a group needs it.
  void share_store_with(Backends& group);
  // Collective among the members of a new group.
  void connect(Communicator& group) const;

  // Rank 0 frees the port or the file at which the ranks met.
  void close_store();
  // After this, no backend waits for the other ranks as the process exits.
  void give_up() const;

 private:
  enum class Kind { None, Gloo, Shm, Nccl, Mpi };

  static Kind kind_of(std::string_view name);
  Channels connect_gloo(const Bootstrap& bootstrap, int group, int rank, int size) const;
  bool connect_shm(Communicator& group) const;
  Channel connect_nccl(const Communicator& group) const;
  void agree_on_shm(Communicator& world, std::span<const SharedMemoryUse> uses);

  friend bool idist::is_available(std::string_view backend);

  std::string name_ = "serial";
  Kind kind_ = Kind::None;
  SharedMemoryUse shared_memory_ = SharedMemoryUse::Refused;
  std::chrono::milliseconds timeout_ = default_timeout;
  c10::Device device_ = c10::kCPU;
  Placement placement_;
  std::shared_ptr<Bootstrap> bootstrap_;
};

// For a backend of a process group that the caller made.
Channel adopt_channel(const BackendPointer& backend);

// Whether the MPI of this build can join jobs of that launcher.
bool mpi_fits(LauncherKind launcher);
// Starts MPI and connects its world, which it writes into `placement`. Throws Error if that describes another job.
Channel join_mpi(Placement& placement, std::chrono::milliseconds timeout);

}  // namespace idist::detail
