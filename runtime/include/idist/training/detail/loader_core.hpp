// The part of a loader that does not depend on the dataset's type. Not part of the API.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <idist/training/loader_options.hpp>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <vector>

#pragma GCC visibility push(default)
namespace idist::detail {

struct ErasedBatch {
  // Null at the end of the data.
  std::shared_ptr<void> value;
  std::vector<at::Tensor*> tensors;
  std::size_t samples = 0;
};

// All ranks' indices for one epoch, of which this rank takes every world_size-th.
struct EpochOrder {
  std::vector<std::size_t> indices;
  std::size_t rank = 0;
  std::size_t world_size = 1;
  bool exact = false;
};
using OrderSource = std::function<EpochOrder(std::int64_t epoch)>;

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
};

class LoaderCore {
 public:
  LoaderCore(DataSource source, LoaderOptions options);
  LoaderCore(LoaderCore&&) noexcept;
  LoaderCore& operator=(LoaderCore&&) noexcept;
  ~LoaderCore();

  /// The epoch under way, or else the next one. Each pass over the loader is one epoch, also when it is broken off.
  std::int64_t epoch() const;
  /// Makes the next pass that epoch, from its start.
  void set_epoch(std::int64_t epoch);
  /// This rank's batches in a whole epoch. An Error for a stream of unknown size.
  std::size_t size() const;
  /// This rank's share of the options' values.
  std::size_t batch_size() const;
  std::size_t num_workers() const;

  /// For Checkpoint: the epoch, and how many samples the job has taken from it. The next pass yields the rest.
  nlohmann::json state() const;
  void load_state(const nlohmann::json& state);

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
