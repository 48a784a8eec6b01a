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

/// A range of batches, for one pass at a time. It communicates nothing. Its other members are in LoaderCore.
template <class Batch>
class DataLoader : public detail::LoaderCore {
 public:
  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    Batch& operator*() const { return *batch_; }
    Batch* operator->() const { return batch_.get(); }
    Iterator& operator++() {
      batch_.reset();
      batch_ = std::static_pointer_cast<Batch>(loader_->next());
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t) const { return !batch_; }

   private:
    friend DataLoader;
    DataLoader* loader_ = nullptr;
    std::shared_ptr<Batch> batch_;
  };

  using LoaderCore::LoaderCore;

  Iterator begin() {
    start();
    Iterator first;
    first.loader_ = this;
    return std::move(++first);
  }
  std::default_sentinel_t end() const { return {}; }
};

/// Takes a map-style, stream or stateful dataset. Examples of tensors arrive stacked, other batches as they are.
/// As in LibTorch, each worker thread of a map-style dataset has a copy of it.
template <class Dataset>
DataLoader<detail::BatchOf<Dataset>> auto_dataloader(Dataset dataset, const LoaderOptions& options = {}) {
  return {detail::source_of(std::move(dataset)), options};
}

/// Draws the indices from `sampler`, which is wrapped in a DistributedProxySampler unless it is a DistributedSampler.
template <class Dataset, std::derived_from<torch::data::samplers::Sampler<>> Sampler>
  requires(!detail::StreamDataset<Dataset>)
// NOLINTNEXTLINE(performance-unnecessary-value-param): a sampler given by value is moved
DataLoader<detail::BatchOf<Dataset>> auto_dataloader(Dataset dataset, Sampler sampler,
                                                     const LoaderOptions& options = {}) {
  detail::DataSource source = detail::source_of(std::move(dataset));
  source.order = detail::order_from(std::make_shared<Sampler>(std::move(sampler)), options);
  return {std::move(source), options};
}

}  // namespace idist

// size() counts a whole epoch, which a resumed pass is not, and some streams have none.
template <class Batch>
inline constexpr bool std::ranges::disable_sized_range<idist::DataLoader<Batch>> = true;
#pragma GCC visibility pop
