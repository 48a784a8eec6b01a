#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/data/samplers/distributed.h>
#include <torch/data/samplers/random.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/training/sampler.hpp>
#include <limits>

#include "runtime/supervision/warning.hpp"
#include "runtime/training/data/epoch.hpp"
#include "runtime/training/data/random.hpp"
#include "runtime/training/data/running_pass.hpp"
#include "runtime/training/replicas/membership.hpp"

namespace idist {
namespace {

namespace samplers = torch::data::samplers;

void seed_cpu(std::uint64_t seed) { detail::set_random_states({at::detail::createCPUGenerator(seed).get_state()}); }

}  // namespace

DistributedSampler::DistributedSampler(std::size_t dataset_size, const SamplerOptions& options)
    : dataset_size_(dataset_size), options_(options) {
  if (!options.world_size) detail::check_joined("DistributedSampler");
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
  running_.reset();
  batch_ends_.clear();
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

detail::EpochOrder DistributedSampler::epoch_order(std::size_t batch_size) const {
  detail::EpochOrder order = batched_order(batch_size);
  order.rank = *options_.rank;
  order.world_size = *options_.world_size;
  order.exact = options_.exact;
  return order;
}

void DistributedSampler::begin_pass(std::size_t batch_size) {
  // A caller may ask for everything at once.
  const std::size_t of_job =
      std::min<std::size_t>(batch_size, std::numeric_limits<std::int32_t>::max()) * *options_.world_size;
  detail::EpochOrder order = epoch_order(of_job);
  if (*options_.world_size == get_world_size()) {
    running_ = std::make_shared<detail::RunningPass>(Group().ranks());
    running_->claim_order(c10::str("the sampler of ", order.indices.size(), " samples in epoch ", epoch_),
                          order.indices);
  }
  const bool has_own_batches = !order.ends.empty();
  const detail::IndexPlan plan(std::move(order), 0, of_job, /*drop_last=*/false);
  pass_.emplace();
  for (std::size_t number = 0; number < plan.batches(); ++number) {
    std::ranges::copy(plan.batch(number).indices, std::back_inserter(*pass_));
    if (has_own_batches) batch_ends_.push_back(pass_->size());
  }
}

std::optional<std::vector<std::size_t>> DistributedSampler::next(std::size_t batch_size) {
  if (!pass_) begin_pass(batch_size);
  if (taken_ >= pass_->size()) return std::nullopt;
  if (!batch_ends_.empty()) batch_size = *std::ranges::upper_bound(batch_ends_, taken_) - taken_;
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
  constexpr std::size_t any_size = 4096;
  std::vector<std::size_t> all = batched_order(any_size).indices;
  detail::cycle_to(all, evened(all.size()));
  return all;
}

detail::EpochOrder DistributedProxySampler::batched_order(std::size_t batch_size) const {
  const auto restore = c10::make_scope_exit([states = detail::random_states()] { detail::set_random_states(states); });
  seed_cpu(epoch_seed());
  // Python's RandomSampler shuffles with a seed that it draws, where LibTorch's uses the generator as it is.
  const bool draws_seed = dynamic_cast<samplers::RandomSampler*>(sampler_.get()) != nullptr;
  const at::Generator seeds = at::detail::createCPUGenerator(epoch_seed());

  std::vector<std::size_t> all, ends;
  const auto append_pass = [&] {
    if (draws_seed) seed_cpu(at::empty({}, at::kLong).random_(seeds).item<std::int64_t>());
    sampler_->reset(std::nullopt);
    const std::size_t before = all.size();
    for (std::optional<std::vector<std::size_t>> batch; (batch = sampler_->next(batch_size)) && !batch->empty();) {
      all.insert(all.end(), batch->begin(), batch->end());
      ends.push_back(all.size());
    }
    return all.size() > before;
  };
  append_pass();
  for (std::size_t number = 0; number < ends.size(); ++number) {
    if (ends[number] != std::min((number + 1) * batch_size, all.size())) return {.indices = all, .ends = ends};
  }
  const std::size_t size = evened(all.size());
  while (all.size() < size && append_pass()) {
  }
  detail::cycle_to(all, size);
  return {all};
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
  return [shared, first_epoch = shared->epoch()](std::int64_t epoch, std::size_t batch_size) {
    shared->set_epoch(first_epoch + epoch);
    return shared->epoch_order(batch_size);
  };
}

detail::OrderSource detail::order_from(BatchSampler sampler, const LoaderOptions& options) {
  const EpochOrder empty{.rank = options.presharded ? 0 : static_cast<std::size_t>(options.group.rank()),
                         .world_size = options.presharded ? 1 : static_cast<std::size_t>(options.group.size()),
                         .exact = options.exact};
  return [sampler = std::move(sampler), empty, seed = options.seed](std::int64_t epoch, std::size_t /*batch_size*/) {
    const auto restore = c10::make_scope_exit([states = random_states()] { set_random_states(states); });
    seed_cpu(seed + epoch);
    EpochOrder order = empty;
    for (const std::vector<std::size_t>& batch : sampler(epoch)) {
      order.indices.insert(order.indices.end(), batch.begin(), batch.end());
      order.ends.push_back(order.indices.size());
    }
    return order;
  };
}

}  // namespace idist
