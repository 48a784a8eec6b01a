// Which samples make up each of a rank's batches in one pass.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <idist/training/detail/loader_core.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "runtime/training/data/random.hpp"

namespace idist::detail {

inline std::size_t divide_up(std::size_t dividend, std::size_t divisor) { return (dividend + divisor - 1) / divisor; }

struct Sharding {
  std::size_t rank;
  std::size_t world_size;
  // This rank's.
  std::size_t batch_size;
  bool exact;
  bool drop_last;
};

// A map-style dataset: the ranks take turns sample by sample, so after any step the job has used a prefix of the order.
class IndexPlan {
 public:
  // `skipped` samples at the start of the order have been used already.
  IndexPlan(std::vector<std::size_t> order, std::size_t skipped, const Sharding& sharding) : sharding_(sharding) {
    skipped = std::min(skipped, order.size());
    if (!sharding.exact)
      cycle_to(order, skipped + (divide_up(order.size() - skipped, sharding.world_size) * sharding.world_size));
    for (std::size_t position = skipped + sharding.rank; position < order.size(); position += sharding.world_size) {
      mine_.push_back(order[position]);
    }
  }

  std::size_t batches() const {
    return sharding_.drop_last ? mine_.size() / sharding_.batch_size : divide_up(mine_.size(), sharding_.batch_size);
  }

  std::vector<std::size_t> batch(std::size_t number) const {
    const std::size_t first = number * sharding_.batch_size;
    return {mine_.data() + first, mine_.data() + std::min(first + sharding_.batch_size, mine_.size())};
  }

 private:
  std::vector<std::size_t> mine_;
  Sharding sharding_;
};

// A stream: every rank reads all of it, and the ranks take turns batch by batch.
class StreamPlan {
 public:
  StreamPlan(DataSource::Read read, std::optional<std::size_t> size, std::size_t skipped, const Sharding& sharding,
             std::uint64_t seed, std::int64_t epoch)
      : read_(std::move(read)), size_(size), skipped_(skipped), sharding_(sharding), seed_(seed), epoch_(epoch) {}

  static std::size_t batches(std::size_t size, const Sharding& sharding) {
    if (sharding.drop_last) return size / sharding.batch_size / sharding.world_size;
    const std::size_t all = divide_up(size, sharding.batch_size);
    return divide_up(all - (sharding.exact ? std::min(all, sharding.rank) : 0), sharding.world_size);
  }

  // Null at the end.
  ErasedBatch next() {
    // Some streams take one size of request only. Where the position lies within a batch, that batch is used again.
    while (position_ < skipped_) {
      ErasedBatch batch = read(sharding_.batch_size);
      if (!batch.value) return {};
      if (position_ > skipped_) unread_ = std::move(batch);
    }

    ErasedBatch mine;
    for (std::size_t turn = 0; turn < sharding_.world_size; ++turn) {
      ErasedBatch batch = unread_.value ? std::exchange(unread_, {}) : read(sharding_.batch_size);
      if (sharding_.drop_last && batch.samples < sharding_.batch_size) return {};
      if (!batch.value) break;
      // Should the stream end before this rank's turn, it repeats the round's last batch.
      if (turn == sharding_.rank || (turn < sharding_.rank && !sharding_.exact)) mine = std::move(batch);
    }
    return mine;
  }

 private:
  ErasedBatch read(std::size_t samples) {
    if (size_) samples = std::min(samples, *size_ - std::min(*size_, position_));
    if (ended_ || samples == 0) return {};
    const BatchSeed seed{seed_, epoch_, position_};
    ErasedBatch batch = read_(samples);
    position_ += batch.samples;
    ended_ = !batch.value;
    return batch;
  }

  DataSource::Read read_;
  std::optional<std::size_t> size_;
  std::size_t skipped_;
  Sharding sharding_;
  std::uint64_t seed_;
  std::uint64_t epoch_;
  std::size_t position_ = 0;
  bool ended_ = false;
  ErasedBatch unread_;
};

}  // namespace idist::detail
