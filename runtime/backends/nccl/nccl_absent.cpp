#include "runtime/backends/nccl/nccl.hpp"

const idist::detail::MakeNccl idist::detail::make_nccl = nullptr;
