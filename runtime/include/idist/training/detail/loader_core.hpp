// The part of a loader that does not depend on the dataset's type. Not part of the API.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <idist/training/detail/tracked.hpp>
#include <idist/training/loader_options.hpp>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace idist::detail {

struct ErasedBatch {
  // Null at the end of the data.
  std::shared_ptr<void> value;
  std::vector<at::Tensor*> tensors;
  std::size_t samples = 0;
  // Where the samples stand in the dataset, as pairs of a first index and a count.
  std::vector<std::pair<std::size_t, std::size_t>> origins;
  // How many samples of the epoch the job has taken with this batch.
  std::size_t taken = 0;
  // This rank's share of the job's batch, in units of an even one.
  double weight = 1;
};

// All ranks' indices for one epoch. Of each of the job's batches, this rank takes every world_size-th.
struct EpochOrder {
  std::vector<std::size_t> indices;
  std::size_t rank = 0;
  std::size_t world_size = 1;
  bool exact = false;
  // Where each batch ends, if a sampler has made its own.
  std::vector<std::size_t> ends;
};
using OrderSource = std::function<EpochOrder(std::int64_t epoch, std::size_t batch_size)>;
using BatchSampler = std::function<std::vector<std::vector<std::size_t>>(std::int64_t epoch)>;
OrderSource order_from(BatchSampler sampler, const LoaderOptions& options);

struct DataSource {
  using Fetch = std::function<ErasedBatch(const std::vector<std::size_t>& indices)>;
  using Read = std::function<ErasedBatch(std::size_t samples)>;

  std::optional<std::size_t> size;
  // A map-style dataset: returns a function that one thread may use while others use theirs.
  std::function<Fetch(bool own_copy)> open_map;
  // A stream: returns a function that reads it from the start.
  std::function<Read()> open_stream;
  // Empty unless the user gave a sampler.
  OrderSource order;
  bool has_batch_sampler = false;
};

class LoaderCore {
 public:
  LoaderCore(DataSource source, LoaderOptions options);
  LoaderCore(LoaderCore&&) noexcept;
  LoaderCore& operator=(LoaderCore&&) noexcept;
  ~LoaderCore();

  /// The epoch under way, or else the next one. After a pass that was broken off, a loader whose state has
  /// been tracked or asked for goes on in that epoch, as a resumed one would. Any other begins the next.
  std::int64_t epoch() const;
  /// Makes the next pass that epoch, from its start.
  void set_epoch(std::int64_t epoch);
  /// This rank's batches in a whole epoch. An Error for a stream of unknown size.
  std::size_t size() const;
  /// This rank's share of the options' values.
  std::size_t batch_size() const;
  std::size_t num_workers() const;

  /// Collective. Takes a row for each sample that the last pass gave this rank, and returns the rows of all ranks in
  /// the dataset's order, each once. A rank that had no batch may pass an undefined tensor, or no pieces.
  at::Tensor gather(const at::Tensor& rows) const;
  at::Tensor gather(const std::vector<at::Tensor>& batches) const;

  /// For Checkpoint: the epoch, and how many samples the job has taken from it. The next pass yields the rest.
  /// A position within an epoch loads only into a loader that has the same order.
  nlohmann::json state() const;
  void load_state(const nlohmann::json& state);
  void on_tracked(Tracked& tracked);

 protected:
  void start();
  // Null at the end of the epoch.
  std::shared_ptr<void> next();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace idist::detail
#pragma GCC visibility pop
