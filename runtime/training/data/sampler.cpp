#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/data/samplers/distributed.h>
#include <torch/data/samplers/random.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/training/sampler.hpp>

#include "runtime/supervision/warning.hpp"
#include "runtime/training/data/random.hpp"

namespace idist {
namespace {

namespace samplers = torch::data::samplers;

void seed_cpu(std::uint64_t seed) { detail::set_random_states({at::detail::createCPUGenerator(seed).get_state()}); }

}  // namespace

DistributedSampler::DistributedSampler(std::size_t dataset_size, const SamplerOptions& options)
    : dataset_size_(dataset_size), options_(options) {
  const int rank = options_.rank.emplace(options.rank.value_or(get_rank()));
  const int world_size = options_.world_size.emplace(options.world_size.value_or(get_world_size()));
  if (rank < 0 || rank >= world_size) {
    throw Error(c10::str("a sampler's rank must lie from 0 to its world size less 1, not ", rank, " of ", world_size));
  }
  if (options.exact && options.drop_last) throw Error("a sampler cannot be both exact and drop_last");
}

void DistributedSampler::set_epoch(std::int64_t epoch) {
  epoch_ = epoch;
  pass_.reset();
  taken_ = 0;
}

std::size_t DistributedSampler::evened(std::size_t dataset_size) const {
  if (options_.exact) return dataset_size;
  const auto ranks = static_cast<std::size_t>(*options_.world_size);
  return (dataset_size + (options_.drop_last ? 0 : ranks - 1)) / ranks * ranks;
}

std::uint64_t DistributedSampler::epoch_seed() const { return options_.seed + epoch_; }

std::vector<std::size_t> DistributedSampler::order() const {
  std::vector<std::size_t> all = detail::permutation(dataset_size_, options_.shuffle, epoch_seed());
  detail::cycle_to(all, evened(dataset_size_));
  return all;
}

std::vector<std::size_t> DistributedSampler::indices() const {
  const std::vector<std::size_t> all = order();
  std::vector<std::size_t> mine;
  for (std::size_t position = *options_.rank; position < all.size(); position += *options_.world_size) {
    mine.push_back(all[position]);
  }
  return mine;
}

void DistributedSampler::reset(std::optional<std::size_t> new_size) {
  dataset_size_ = new_size.value_or(dataset_size_);
  if (pass_) set_epoch(epoch_ + 1);
}

std::optional<std::vector<std::size_t>> DistributedSampler::next(std::size_t batch_size) {
  if (!pass_) pass_ = indices();
  if (taken_ >= pass_->size()) return std::nullopt;
  const std::size_t first = std::exchange(taken_, taken_ + std::min(batch_size, pass_->size() - taken_));
  return std::vector<std::size_t>(pass_->data() + first, pass_->data() + taken_);
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("epoch", c10::IValue(epoch_));
  archive.write("taken", c10::IValue(static_cast<std::int64_t>(taken_)));
}

void DistributedSampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue epoch, taken;
  archive.read("epoch", epoch);
  archive.read("taken", taken);
  set_epoch(epoch.toInt());
  taken_ = taken.toInt();
}

DistributedProxySampler::DistributedProxySampler(std::shared_ptr<samplers::Sampler<>> sampler,
                                                 const SamplerOptions& options)
    : DistributedSampler(0, options), sampler_(std::move(sampler)) {
  if (!sampler_) throw Error("DistributedProxySampler got a null sampler");
  if (dynamic_cast<DistributedSampler*>(sampler_.get()) != nullptr ||
      dynamic_cast<samplers::DistributedSampler<>*>(sampler_.get()) != nullptr) {
    throw Error("this sampler is distributed already, and would be divided twice; use idist::DistributedSampler alone");
  }
}

std::vector<std::size_t> DistributedProxySampler::order() const {
  const auto restore = c10::make_scope_exit([states = detail::random_states()] { detail::set_random_states(states); });
  seed_cpu(epoch_seed());
  // Python's RandomSampler shuffles with a seed that it draws, where LibTorch's uses the generator as it is.
  const bool draws_seed = dynamic_cast<samplers::RandomSampler*>(sampler_.get()) != nullptr;
  const at::Generator seeds = at::detail::createCPUGenerator(epoch_seed());

  std::vector<std::size_t> all;
  const auto append_pass = [&] {
    constexpr std::size_t chunk = 4096;
    if (draws_seed) seed_cpu(at::empty({}, at::kLong).random_(seeds).item<std::int64_t>());
    sampler_->reset(std::nullopt);
    const std::size_t before = all.size();
    for (std::optional<std::vector<std::size_t>> batch; (batch = sampler_->next(chunk)) && !batch->empty();) {
      all.insert(all.end(), batch->begin(), batch->end());
    }
    return all.size() > before;
  };
  append_pass();
  const std::size_t size = evened(all.size());
  while (all.size() < size && append_pass()) {
  }
  detail::cycle_to(all, size);
  return all;
}

detail::OrderSource detail::order_from(std::shared_ptr<samplers::Sampler<>> sampler, const LoaderOptions& options) {
  const int rank = options.presharded ? 0 : options.group.rank();
  const int world_size = options.presharded ? 1 : options.group.size();
  auto shared = std::dynamic_pointer_cast<DistributedSampler>(sampler);
  if (!shared) {
    const SamplerOptions of_loader{.seed = options.seed, .rank = rank, .world_size = world_size};
    shared = std::make_shared<DistributedProxySampler>(std::move(sampler), of_loader);
  }
  SamplerOptions& own = shared->options_;
  if (own.rank != rank || own.world_size != world_size) {
    warn(c10::str("the sampler is for rank ", *own.rank, " of ", *own.world_size, ", but the loader for rank ", rank,
                  " of ", world_size));
  }
  if (options.exact && own.drop_last) throw Error("a loader cannot be exact with a sampler that has drop_last");
  own.exact = own.exact || options.exact;
  return [shared, first_epoch = shared->epoch()](std::int64_t epoch) {
    shared->set_epoch(first_epoch + epoch);
    return EpochOrder{shared->order(), static_cast<std::size_t>(*shared->options_.rank),
                      static_cast<std::size_t>(*shared->options_.world_size), shared->options_.exact};
  };
}

}  // namespace idist
