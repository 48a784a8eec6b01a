// LibTorch's NCCL backend. The build takes nccl.cpp if LibTorch has CUDA, and nccl_absent.cpp if not.
#pragma once

#include <c10/core/Device.h>

#include <chrono>
#include <string>
#include <vector>

#include "runtime/backends/c10d_fwd.hpp"
#include "runtime/backends/capabilities.hpp"

namespace idist::detail {

inline const Capabilities nccl_capabilities{.name = "nccl",
                                            .device = c10::kCUDA,
                                            .has_reduce_scatter = true,
                                            .has_bitwise_ops = false,
                                            .averages_floats = true,
                                            .needs_shutdown = true};
inline constexpr const char* visible_gpus_variable = "CUDA_VISIBLE_DEVICES";

struct NcclGroup {
  std::string name;
  std::vector<int> job_ranks;
  int rank;
  c10::Device device;
  std::chrono::milliseconds timeout;
};

using MakeNccl = c10::intrusive_ptr<c10d::Backend> (*)(const c10::intrusive_ptr<c10d::Store>&, const NcclGroup&);

// Null in a build without NCCL. Collective; depending on LibTorch, the ranks connect now or at their first operation.
extern const MakeNccl make_nccl;

}  // namespace idist::detail
