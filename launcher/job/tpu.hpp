// What torch-tpu needs from its launcher. Its ranks find each other through a list with an address for each, and
// libtpu must be told the shape of the slice, which is all of the job's chips.
#pragma once

#include <string>
#include <vector>

#include "launcher/cli/settings.hpp"

namespace idistrun::job {

namespace tpu_variables {
inline constexpr const char* addresses = "TORCH_TPU_SLICEBUILDER_ADDRESSES";
inline constexpr const char* topology = "TORCH_TPU_TOPOLOGY";
inline constexpr const char* session = "TORCH_TPU_XPROF_SESSION_ID";
inline constexpr const char* base_port = "TORCH_TPU_BASE_PORT";
inline constexpr const char* visible_devices = "TPU_VISIBLE_DEVICES";
}  // namespace tpu_variables

struct TpuSpec {
  std::string topology;
  int base_port = 0;                 // local rank 0's; the other workers follow
  std::vector<std::string> devices;  // by local rank; empty if each worker's is its LOCAL_RANK
};

// What the nodes have told each other, for one generation.
struct TpuSlice {
  std::vector<std::string> hosts;  // by node rank
  std::string session;             // under which the ranks' profiles are merged
};

// Leaves out the addresses and the session if `inherited` has them.
cli::Environment tpu_worker_variables(const TpuSpec& spec, const TpuSlice& slice, const std::vector<int>& node_sizes,
                                      int local_rank, const cli::Environment& inherited);

}  // namespace idistrun::job
