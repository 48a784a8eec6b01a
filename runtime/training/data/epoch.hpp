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

// Of `total` things, when the first ranks get one more than the others.
inline std::size_t share_of(std::size_t total, std::size_t rank, std::size_t ranks) {
  return (total + ranks - 1 - rank) / ranks;
}

struct Sharding {
  std::size_t rank;
  std::size_t world_size;
  // Of all those ranks.
  std::size_t batch_size;
  bool exact;
  bool drop_last;
};

// A map-style dataset: the ranks take turns sample by sample, so after any step the job has used a prefix of the order.
class IndexPlan {
 public:
  struct Batch {
    std::vector<std::size_t> indices;
    // In the order. A last batch counts as a full one, unless a sampler has made it.
    std::size_t begin, end;
    double weight;
  };

  // `skipped` samples at the start of the order have been used already.
  IndexPlan(EpochOrder order, std::size_t skipped, std::size_t batch_size, bool drop_last) : order_(std::move(order)) {
    std::vector<std::size_t>& indices = order_.indices;
    const std::size_t ranks = order_.world_size;
    std::size_t begin = std::min(skipped, indices.size());
    // Where all other batches are shared evenly, the last is too, with the samples that DistributedSampler repeats.
    if (order_.ends.empty() && !order_.exact && batch_size % ranks == 0) {
      cycle_to(indices, begin + (divide_up(indices.size() - begin, ranks) * ranks));
    }
    for (auto own_end = order_.ends.begin(); begin < indices.size();) {
      own_end = std::upper_bound(own_end, order_.ends.end(), begin);
      const std::size_t end = order_.ends.empty() ? begin + batch_size : *own_end;
      const std::size_t size = std::min(end, indices.size()) - begin;
      if (drop_last && end >= indices.size() && size < batch_size) break;
      if (!order_.exact || order_.rank < size) batches_.emplace_back(begin, end);
      begin = end;
    }
  }

  std::size_t batches() const { return batches_.size(); }

  Batch batch(std::size_t number) const {
    const auto [begin, end] = batches_[number];
    const std::size_t size = std::min(end, order_.indices.size()) - begin, ranks = order_.world_size;
    // With fewer samples than ranks, several ranks take the same one, and share its weight.
    const std::size_t first = order_.rank % size;
    Batch batch{{}, begin, end, 1};
    for (std::size_t place = first; place < size; place += ranks)
      batch.indices.push_back(order_.indices[begin + place]);
    if (size >= ranks || !order_.exact) {
      batch.weight =
          static_cast<double>(batch.indices.size() * ranks) / static_cast<double>(size * share_of(ranks, first, size));
    }
    return batch;
  }

 private:
  EpochOrder order_;
  std::vector<std::pair<std::size_t, std::size_t>> batches_;
};

// A stream: every rank reads all of it, and the ranks take turns batch by batch.
class StreamPlan {
 public:
  StreamPlan(DataSource::Read read, std::optional<std::size_t> size, std::size_t skipped, const Sharding& sharding,
             std::uint64_t seed, std::int64_t epoch)
      : read_(std::move(read)), size_(size), skipped_(skipped), sharding_(sharding), seed_(seed), epoch_(epoch) {}

  static std::size_t batches(std::size_t size, const Sharding& sharding) {
    const std::size_t ranks = sharding.world_size, rest = sharding.drop_last ? 0 : size % sharding.batch_size;
    const std::size_t before_turn =
        (sharding.batch_size / ranks * sharding.rank) + std::min(sharding.rank, sharding.batch_size % ranks);
    return (size / sharding.batch_size) + (rest > (sharding.exact ? before_turn : 0) ? 1 : 0);
  }

  // Null at the end.
  ErasedBatch next() {
    // Some streams take one size of request only. Where the position lies within a batch, that batch is used again.
    for (std::size_t turn = 0; position_ < skipped_; ++turn) {
      ErasedBatch batch = read(share(turn % sharding_.world_size));
      if (!batch.value) return {};
      if (position_ > skipped_) unread_ = std::move(batch);
    }

    ErasedBatch mine;
    for (std::size_t turn = 0; turn < sharding_.world_size; ++turn) {
      ErasedBatch batch = unread_.value ? std::exchange(unread_, {}) : read(share(turn));
      if (sharding_.drop_last && batch.samples < share(turn)) return {};
      if (!batch.value) break;
      // Should the stream end before this rank's turn, it repeats the round's last batch.
      if (turn == sharding_.rank || (turn < sharding_.rank && !sharding_.exact)) mine = std::move(batch);
    }
    mine.taken = position_;
    return mine;
  }

 private:
  std::size_t share(std::size_t turn) const { return share_of(sharding_.batch_size, turn, sharding_.world_size); }

  ErasedBatch read(std::size_t samples) {
    if (size_) samples = std::min(samples, *size_ - std::min(*size_, position_));
    if (ended_ || samples == 0) return {};
    const BatchSeed seed{seed_, epoch_, position_};
    ErasedBatch batch = read_(samples);
    batch.origins = {{position_, batch.samples}};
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
