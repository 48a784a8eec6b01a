// LibTorch's NCCL backend. The build takes nccl.cpp if LibTorch has CUDA, and nccl_absent.cpp if not.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/intrusive_ptr.h>

#include <chrono>
#include <string>
#include <vector>

namespace c10d {
class Backend;
class Store;
}  // namespace c10d

namespace idist::detail {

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
