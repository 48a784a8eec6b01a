// Loaders that give each rank its part of a LibTorch dataset.
#pragma once

#include <torch/data/datasets/base.h>

#include <concepts>
#include <cstddef>
#include <idist/training/detail/dataset.hpp>
#include <idist/training/detail/loader_core.hpp>
#include <idist/training/loader_options.hpp>
#include <idist/training/sampler.hpp>
#include <iterator>
#include <memory>
#include <ranges>
#include <utility>

#pragma GCC visibility push(default)
namespace idist {

/// A range of batches, for one pass at a time. Only gather() communicates. Its other members are in LoaderCore.
template <class Batch>
class DataLoader : public detail::LoaderCore {
 public:
  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Batch& operator*() const { return *batch(); }
    Batch* operator->() const { return batch(); }
    Iterator& operator++() {
      batch();
      batch_.reset();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t) const { return batch() == nullptr; }

   private:
    friend DataLoader;

    // Taken only when it is looked at, so that the loader's position and weight are those of the batch in use.
    Batch* batch() const {
      if (!batch_ && loader_ != nullptr) batch_ = std::static_pointer_cast<Batch>(loader_->next());
      if (!batch_) loader_ = nullptr;
      return batch_.get();
    }

    mutable DataLoader* loader_ = nullptr;
    mutable std::shared_ptr<Batch> batch_;
  };

  using LoaderCore::LoaderCore;

  Iterator begin() {
    start();
    Iterator first;
    first.loader_ = this;
    return first;
  }
  std::default_sentinel_t end() const { return {}; }
};

/// Takes a map-style, stream or stateful dataset. `collate` turns this rank's samples into a batch. By default,
/// examples of tensors are stacked, and others arrive as they are. As in LibTorch, each worker thread of a map-style
/// dataset has a copy of it.
template <class Dataset, class Collate = detail::DefaultCollate>
DataLoader<detail::BatchOf<Dataset, Collate>> auto_dataloader(Dataset dataset, const LoaderOptions& options = {},
                                                              const Collate& collate = {}) {
  return {detail::source_of(std::move(dataset), collate), options};
}

/// Asks `sampler` for the job's batches, and divides each among the ranks. It is wrapped in a DistributedProxySampler
/// unless it is a DistributedSampler. It may also be a batch sampler: a function from the epoch to a vector with the
/// indices of each batch, which gives the same on all ranks. `batch_size` and `drop_last` then do nothing.
template <class Dataset, class Sampler, class Collate = detail::DefaultCollate>
  requires(!detail::StreamDataset<Dataset> && (std::derived_from<Sampler, torch::data::samplers::Sampler<>> ||
                                               std::convertible_to<Sampler, detail::BatchSampler>))
// NOLINTNEXTLINE(performance-unnecessary-value-param): a sampler given by value is moved
DataLoader<detail::BatchOf<Dataset, Collate>> auto_dataloader(Dataset dataset, Sampler sampler,
                                                              const LoaderOptions& options = {},
                                                              const Collate& collate = {}) {
  detail::DataSource source = detail::source_of(std::move(dataset), collate);
  if constexpr (std::convertible_to<Sampler, detail::BatchSampler>) {
    source.order = detail::order_from(detail::BatchSampler(std::move(sampler)), options);
    source.has_batch_sampler = true;
  } else {
    source.order = detail::order_from(std::make_shared<Sampler>(std::move(sampler)), options);
  }
  return {std::move(source), options};
}

}  // namespace idist

// size() counts a whole epoch, which a resumed pass is not, and some streams have none.
template <class Batch>
inline constexpr bool std::ranges::disable_sized_range<idist::DataLoader<Batch>> = true;
#pragma GCC visibility pop
