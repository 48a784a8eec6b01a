// What auto_dataloader can be asked for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <idist/group.hpp>

#pragma GCC visibility push(default)
namespace idist {

struct LoaderOptions {
  /// Of the whole job: the ranks' shares differ by one sample at most. One below the world size is each rank's own.
  std::size_t batch_size = 1;
  /// A new order in each epoch, from `seed`. Not with a sampler or a stream.
  bool shuffle = false;
  /// Leaves out a last batch that is not full.
  bool drop_last = false;
  /// For evaluation: yields each sample once, where ranks otherwise repeat a few to get equally many batches.
  bool exact = false;
  /// Threads that load ahead, for the whole node: each rank gets its share, rounded up. A stream uses one at most.
  std::size_t num_workers = 0;
  /// Must be the same on all ranks.
  std::uint64_t seed = 0;
  /// These two apply when device() is a GPU, and the second also on XLA.
  bool pin_memory = true;
  bool to_device = true;
  /// The dataset holds this rank's samples only, so the loader yields them all.
  bool presharded = false;
  Group group;
  /// Where the shares differ, weighs each rank's gradients by its share, as a loss that is a mean needs. Turn it off
  /// for a loss that is a sum.
  bool weigh_shares = true;
};

}  // namespace idist
#pragma GCC visibility pop
