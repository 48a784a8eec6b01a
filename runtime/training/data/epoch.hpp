// Which samples make up each of a rank's batches in one pass.
#pragma once

#include <cstddef>
#include <cstdint>
#include <idist/training/detail/loader_core.hpp>
#include <optional>
#include <vector>

namespace idist::detail {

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
  IndexPlan(std::vector<std::size_t> order, std::size_t skipped, const Sharding& sharding);

  std::size_t batches() const;
  std::vector<std::size_t> batch(std::size_t number) const;

 private:
  std::vector<std::size_t> mine_;
  Sharding sharding_;
};

// A stream: every rank reads all of it, and the ranks take turns batch by batch.
class StreamPlan {
 public:
  StreamPlan(DataSource::Read read, std::optional<std::size_t> size, std::size_t skipped, const Sharding& sharding,
             std::uint64_t seed, std::int64_t epoch);

  static std::size_t batches(std::size_t size, const Sharding& sharding);
  // Null at the end.
  ErasedBatch next();

 private:
  ErasedBatch read(std::size_t samples);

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
