#include "runtime/bootstrap/gpu_sharing.hpp"

#include <idist/error.hpp>
#include <map>
#include <utility>
#include <vector>

#include "runtime/backends/describe_ranks.hpp"

namespace idist::detail {

GpuClaim claim_gpu(const GpuId& gpu, const std::string& hostname, const Variables& variables) {
  return {.gpu = gpu,
          .host = std::hash<std::string>()(variables("NCCL_HOSTID").value_or(hostname)),
          .may_share = variables("NCCL_MULTI_RANK_GPU_ENABLE").value_or("0") != "0"};
}

void require_own_gpus(std::span<const GpuClaim> claims) {
  std::map<std::pair<std::uint64_t, GpuId>, std::vector<int>> users;
  for (int rank = 0; rank < std::ssize(claims); ++rank) {
    if (!claims[rank].may_share) users[{claims[rank].host, claims[rank].gpu}].push_back(rank);
  }
  for (const GpuClaim& claim : claims) {
    const std::vector<int>& ranks = users[{claim.host, claim.gpu}];
    if (ranks.size() < 2) continue;
    throw Error(describe_ranks(ranks) + " have the same GPU, and NCCL needs one for each; start fewer workers per " +
                "node, show them more GPUs in " + visible_gpus_variable + ", or choose gloo");
  }
}

}  // namespace idist::detail
