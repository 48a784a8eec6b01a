// Joining a job, and this process's place in it. With no context, a process is rank 0 of 1, on the CPU.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <idist/group.hpp>
#include <iosfwd>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace c10d {
class ProcessGroup;
}

#pragma GCC visibility push(default)
namespace idist {

/// As in torch.distributed.
inline constexpr std::chrono::minutes default_timeout{30};

/// For initialize().
struct InitOptions {
  /// Where the ranks meet: "env://" (wherever the launcher says), "tcp://HOST:PORT" or "file://PATH".
  std::string init_method = "env://";
  /// These two replace what the launcher says.
  std::optional<int> rank;
  std::optional<int> world_size;
  /// How long joining, and each operation after it, waits for the other ranks.
  std::chrono::milliseconds timeout = default_timeout;
};

/// Joins the job that a launcher started, or makes a job of one. Collective; can be repeated after finalize().
/// `backend` is "auto" or one of available_backends(). One that cannot run is an error, never replaced by another.
void initialize(std::string_view backend = "auto", const InitOptions& options = {});

/// Checks that all ranks made the same calls, and leaves the job. Collective; does nothing with no context.
/// A process that exits with status 0 finalizes by itself, and exits with 1 instead if that fails.
void finalize();

/// True from initialize() or sync() until finalize().
bool is_initialized();

/// Makes a process group of your own the context, in place of initialize(). All its members call this.
/// finalize() leaves it usable.
void sync(const c10::intrusive_ptr<c10d::ProcessGroup>& process_group);

/// The c10d group behind `group`; null if the context is serial or absent, or this rank is no member.
/// It stops working at finalize(). Callers include <torch/csrc/distributed/c10d/ProcessGroup.hpp>.
c10::intrusive_ptr<c10d::ProcessGroup> process_group(const Group& group = {});

/// This process's rank in the job, or its position in `group` (-1 if it is no member).
int get_rank(const Group& group = {});
/// The number of ranks in the job, or in `group`.
int get_world_size(const Group& group = {});
/// This process's position among those of its node.
int get_local_rank();
/// The number of ranks on this node. Other nodes may have more or fewer.
int get_nproc_per_node();
/// This node's position among the nodes.
int get_node_rank();
/// The number of nodes in the job.
int get_nnodes();
/// Overrides the local rank until finalize(). To choose the GPU by it, call it before initialize() or sync().
void set_local_rank(int local_rank);

/// This machine's name, with no look-up.
std::string hostname();
/// Where this rank computes: cuda:LOCAL_RANK on NCCL, the XLA device on xla-tpu, the current GPU in a serial context
/// that has one, else the CPU.
c10::Device device();
/// An XLA device only records operations. This has it run them, as auto_optim and auto_dataloader do at each step.
/// Does nothing on other devices.
void mark_step();

/// The backend in use: what "auto" chose, and "serial" when there is none.
std::string backend();
/// The backend that carries the tensors of `group`; "serial" if this rank is alone or no member.
std::string backend(const Group& group);
/// "serial", "native-dist", "horovod-dist" or "xla-dist".
std::string model_name();
/// The backends that this build can run on this machine.
std::vector<std::string> available_backends();
/// Whether `backend` is "auto" or among those.
bool is_available(std::string_view backend);
/// Whether torch_xla can be loaded, and so "xla-tpu" is among them.
bool has_xla_support();

/// Writes one line with the answers to the queries above, to `out` or else to standard error.
void show_config(std::ostream& out);
void show_config();

}  // namespace idist
#pragma GCC visibility pop
