#include "runtime/backends/nccl/nccl.hpp"

#include <cstdlib>

// LibTorch 2.16 has only the second implementation.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif

namespace idist::detail {
namespace {

c10::intrusive_ptr<c10d::Backend> make(const c10::intrusive_ptr<c10d::Store>& store, const NcclGroup& group) {
  // The host does not wait for NCCL's kernels, so only the watchdog can notice a timeout. 1 has it abort the
  // communicators and then end the process, before anything acts on a half-reduced tensor. The default skips the abort.
  ::setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1", /*replace=*/0);

  const auto options = Nccl::Options::create();
  options->timeout = group.timeout;
  options->group_name = group.name;
  options->global_ranks_in_group.assign(group.job_ranks.begin(), group.job_ranks.end());
  auto nccl = c10::make_intrusive<Nccl>(store, group.rank, static_cast<int>(group.job_ranks.size()), options);
  nccl->setBoundDeviceId(group.device);
  return nccl;
}

}  // namespace

const MakeNccl make_nccl = make;

}  // namespace idist::detail
