// Samplers that give each rank its part of a dataset, with the indices that Python's classes of these names give.
#pragma once

#include <torch/data/samplers/base.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <idist/training/detail/loader_core.hpp>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

struct SamplerOptions {
  bool shuffle = true;
  /// Must be the same on all ranks.
  std::uint64_t seed = 0;
  /// Evens out the ranks' parts by leaving out the last samples, instead of repeating the first.
  bool drop_last = false;
  /// Leaves the parts uneven, so that each sample occurs once.
  bool exact = false;
  /// These two replace the context's.
  std::optional<int> rank;
  std::optional<int> world_size;
};

namespace detail {
class RunningPass;
OrderSource order_from(std::shared_ptr<torch::data::samplers::Sampler<>> sampler, const LoaderOptions& options);
}  // namespace detail

/// Also works with LibTorch's make_data_loader, where each reset() after a pass begins the next epoch.
class DistributedSampler : public torch::data::samplers::Sampler<> {
 public:
  explicit DistributedSampler(std::size_t dataset_size, const SamplerOptions& options = {});

  std::int64_t epoch() const { return epoch_; }
  void set_epoch(std::int64_t epoch);
  /// This rank's indices in the current epoch.
  std::vector<std::size_t> indices() const;

  void reset(std::optional<std::size_t> new_size = std::nullopt) override;
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  /// All ranks' indices in the current epoch, interleaved.
  virtual std::vector<std::size_t> order() const;
  /// The same for a loader whose batches have this size in the whole job.
  virtual detail::EpochOrder batched_order(std::size_t /*batch_size*/) const { return {order()}; }
  /// How many indices order() has, given the dataset's size.
  std::size_t evened(std::size_t dataset_size) const;
  std::uint64_t epoch_seed() const;

 private:
  friend detail::OrderSource detail::order_from(std::shared_ptr<torch::data::samplers::Sampler<>>,
                                                const LoaderOptions&);

  detail::EpochOrder epoch_order(std::size_t batch_size) const;
  void begin_pass(std::size_t batch_size);

  std::size_t dataset_size_;
  SamplerOptions options_;
  std::int64_t epoch_ = 0;
  std::optional<std::vector<std::size_t>> pass_;
  std::size_t taken_ = 0;
  std::shared_ptr<detail::RunningPass> running_;
  std::vector<std::size_t> batch_ends_;  // in pass_, if the sampler makes batches of its own
};

/// Shares out the indices of any finite sampler. That one must take its random numbers from LibTorch's default
/// generator, which is seeded alike on all ranks while it runs and is then put back as it was.
class DistributedProxySampler : public DistributedSampler {
 public:
  /// `options.shuffle` has no effect.
  explicit DistributedProxySampler(std::shared_ptr<torch::data::samplers::Sampler<>> sampler,
                                   const SamplerOptions& options = {});
  template <std::derived_from<torch::data::samplers::Sampler<>> Inner>
    requires(!std::same_as<Inner, DistributedProxySampler>)
  // NOLINTNEXTLINE(performance-unnecessary-value-param): a sampler given by value is moved
  explicit DistributedProxySampler(Inner sampler, const SamplerOptions& options = {})
      : DistributedProxySampler(std::make_shared<Inner>(std::move(sampler)), options) {}

 protected:
  std::vector<std::size_t> order() const override;
  detail::EpochOrder batched_order(std::size_t batch_size) const override;

 private:
  std::shared_ptr<torch::data::samplers::Sampler<>> sampler_;
};

}  // namespace idist
#pragma GCC visibility pop
