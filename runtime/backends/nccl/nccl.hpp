// LibTorch's NCCL backend. The build takes nccl.cpp if LibTorch has CUDA, and nccl_absent.cpp if not.
#pragma once

#include <c10/core/Device.h>

#include <array>
#include <chrono>
#include <functional>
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
  // Called on the watchdog's thread, if that is about to end the process for a timeout and will throw nothing.
  std::function<void()> on_timeout;
};

// The same in every process, whichever GPUs it is shown.
using GpuId = std::array<char, 16>;

struct NcclSupport {
  // Collective; depending on LibTorch, the ranks connect now or at their first operation.
  c10::intrusive_ptr<c10d::Backend> (*make)(const c10::intrusive_ptr<c10d::Store>&, const NcclGroup&) = nullptr;
  GpuId (*identify)(c10::Device) = nullptr;
  // Such as "ROCm", if LibTorch is built for GPUs that this library cannot use.
  const char* other_platform = nullptr;
};

// Its functions are null in a build without NCCL.
extern const NcclSupport nccl;

}  // namespace idist::detail
