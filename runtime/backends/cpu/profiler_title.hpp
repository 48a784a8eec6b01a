// The names under which torch.profiler shows the backend's calls. They follow Gloo's.
#pragma once

#include <ATen/record_function.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

namespace idist::detail::shm {

// Null while nothing is being profiled, which spares a call the cost of asking.
inline const char* profiler_title(c10d::OpType type) {
  if (!at::hasCallbacks()) return nullptr;
  using enum c10d::OpType;
  switch (type) {
    case ALLREDUCE:
    case ALLREDUCE_COALESCED:
      return "shm:all_reduce";
    case REDUCE:
      return "shm:reduce";
    case BROADCAST:
      return "shm:broadcast";
    case ALLGATHER:
    case ALLGATHER_COALESCED:
    case _ALLGATHER_BASE:
      return "shm:all_gather";
    case REDUCE_SCATTER:
    case _REDUCE_SCATTER_BASE:
      return "shm:reduce_scatter";
    case GATHER:
      return "shm:gather";
    case SCATTER:
      return "shm:scatter";
    case ALLTOALL:
    case ALLTOALL_BASE:
      return "shm:all_to_all";
    case BARRIER:
      return "shm:barrier";
    case SEND:
      return "shm:send";
    case RECV:
      return "shm:recv";
    default:
      return "shm:collective";
  }
}

}  // namespace idist::detail::shm
