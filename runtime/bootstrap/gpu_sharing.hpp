// Finds ranks that have taken the same GPU, which NCCL would refuse later and less clearly.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "runtime/backends/nccl/nccl.hpp"
#include "runtime/bootstrap/placement.hpp"

namespace idist::detail {

// Ranks send each other this.
struct GpuClaim {
  GpuId gpu;
  // A hash of what NCCL takes for the host.
  std::uint64_t host;
  bool may_share;
};

GpuClaim claim_gpu(const GpuId& gpu, const std::string& hostname, const Variables& variables);

// `claims` are in the order of rank. Throws Error, on every rank alike, if NCCL would refuse them.
void require_own_gpus(std::span<const GpuClaim> claims);

}  // namespace idist::detail
