#include "runtime/backends/nccl/nccl.hpp"

const idist::detail::NcclSupport idist::detail::nccl{.other_platform = IDIST_OTHER_PLATFORM};
