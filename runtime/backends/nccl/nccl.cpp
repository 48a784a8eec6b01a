#include "runtime/backends/nccl/nccl.hpp"

#include <ATen/cuda/CUDAContextLight.h>

#include <bit>
#include <cstdlib>

// LibTorch 2.16 has only the second implementation.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#define IDIST_NCCL2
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
  auto made = c10::make_intrusive<Nccl>(store, group.rank, static_cast<int>(group.job_ranks.size()), options);
#ifdef IDIST_NCCL2
  // This one's watchdog calls abort(), where the first one's throws.
  made->registerAbortHook(0, [backend = made.get(), on_timeout = group.on_timeout] {
    if (backend->getError() == c10d::ErrorType::TIMEOUT) on_timeout();
  });
#endif
  made->setBoundDeviceId(group.device);
  return made;
}

GpuId identify(c10::Device gpu) { return std::bit_cast<GpuId>(at::cuda::getDeviceProperties(gpu.index())->uuid); }

}  // namespace

const NcclSupport nccl{.make = make, .identify = identify};

}  // namespace idist::detail
