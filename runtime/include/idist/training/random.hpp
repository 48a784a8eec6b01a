// Random numbers that repeat from run to run.
#pragma once

#include <ATen/core/Generator.h>

#include <cstdint>

#pragma GCC visibility push(default)
namespace idist {

/// Seeds LibTorch's generators on the CPU and on every GPU. Add get_rank() for dropout that differs between ranks.
void manual_seed(std::uint64_t seed);

/// For a dataset's augmentation. Inside a loader's call to the dataset, this generator's numbers follow from the
/// loader's seed, the epoch and the batch's place in it, whatever the threads do. Elsewhere it is the default one.
at::Generator batch_generator();

}  // namespace idist
#pragma GCC visibility pop
