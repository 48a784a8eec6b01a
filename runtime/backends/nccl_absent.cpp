#include "runtime/backends/nccl.hpp"

const idist::detail::MakeNccl idist::detail::make_nccl = nullptr;
