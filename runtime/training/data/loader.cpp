#include <ATen/core/functional.h>
#include <ATen/ops/stack.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/training/detail/dataset.hpp>
#include <idist/training/detail/loader_core.hpp>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/supervision/warning.hpp"
#include "runtime/training/data/epoch.hpp"
#include "runtime/training/data/prefetcher.hpp"
#include "runtime/training/data/random.hpp"

namespace idist::detail {
namespace {

void check(const DataSource& source, const LoaderOptions& options) {
  if (options.batch_size == 0) throw Error("a loader's batch_size must be 1 or more");
  if (!options.group.is_member()) throw Error(c10::str("rank ", get_rank(), " is no member of the loader's group"));
  if (options.exact && options.drop_last) throw Error("a loader cannot be both exact and drop_last");
  if (options.shuffle && source.order) throw Error("a loader with a sampler cannot also shuffle; the sampler decides");
  if (options.shuffle && source.open_stream) throw Error("a loader cannot shuffle a stream; shuffle in the dataset");
  if (source.open_map && !source.size && !source.order) throw Error("a map-style dataset needs a size() or a sampler");
}

std::size_t share_of_batch(const LoaderOptions& options) {
  const auto ranks = static_cast<std::size_t>(options.group.size());
  const std::size_t share = options.batch_size < ranks ? options.batch_size : options.batch_size / ranks;
  // The size of an exact loader's batches changes no result.
  if (share * ranks != options.batch_size && !options.exact && options.group.rank() == 0) {
    warn(c10::str("batch_size ", options.batch_size, " does not divide among ", ranks, " ranks; each takes ", share,
                  ", which makes ", share * ranks));
  }
  return share;
}

std::size_t share_of_workers(const DataSource& source, std::size_t workers) {
  const auto ranks = static_cast<std::size_t>(get_nproc_per_node());
  if (source.open_stream) return std::min<std::size_t>(workers, 1);
  return workers < ranks ? workers : divide_up(workers, ranks);
}

}  // namespace

at::Tensor stack_samples(const std::vector<at::Tensor>& samples) {
  for (const at::Tensor& sample : samples) {
    if (sample.sizes() == samples.front().sizes()) continue;
    throw Error(c10::str("cannot stack samples of shapes ", samples.front().sizes(), " and ", sample.sizes(),
                         "; give the dataset a collation of its own with map()"));
  }
  return samples.front().defined() ? at::stack(samples) : at::Tensor();
}

struct LoaderCore::State {
  using Producer = Prefetcher::Producer;

  EpochOrder order() const {
    if (source.order) return source.order(epoch);
    return {permutation(*source.size, options.shuffle, options.seed + epoch), rank(), world_size(), options.exact};
  }
  std::size_t rank() const { return options.presharded ? 0 : job_rank; }
  std::size_t world_size() const { return options.presharded ? 1 : job_size; }
  Sharding stream_sharding() const { return {rank(), world_size(), batch_size, options.exact, options.drop_last}; }

  // `taken` counts the whole job's samples, of which a source divided among `ranks` has seen its part.
  std::size_t skipped(std::size_t ranks) const { return taken * ranks / job_size; }

  IndexPlan index_plan(bool from_start) const {
    EpochOrder all = order();
    const Sharding sharding{all.rank, all.world_size, batch_size, all.exact, options.drop_last};
    return {std::move(all.indices), from_start ? 0 : skipped(all.world_size), sharding};
  }

  Producer stream_producer() const {
    const std::uint64_t seed = options.seed + (options.presharded ? std::uint64_t{job_rank} << 32 : 0);
    return [plan = std::make_shared<StreamPlan>(source.open_stream(), source.size, skipped(world_size()),
                                                stream_sharding(), seed, epoch)](std::size_t) { return plan->next(); };
  }

  std::vector<Producer> map_producers() {
    while (fetchers.size() < std::max<std::size_t>(workers, 1)) fetchers.push_back(source.open_map(workers > 1));
    const auto plan = std::make_shared<const IndexPlan>(index_plan(false));
    return c10::fmap(fetchers, [&](const DataSource::Fetch& fetch) -> Producer {
      return [fetch, plan, size = source.size, seed = options.seed, epoch = epoch, first = taken + job_rank,
              stride = batch_size * job_size](std::size_t number) {
        if (number >= plan->batches()) return ErasedBatch();
        const std::vector<std::size_t> indices = plan->batch(number);
        if (const std::size_t largest = std::ranges::max(indices); size && largest >= *size) {
          throw Error(c10::str("the sampler gave index ", largest, ", but the dataset has ", *size, " samples"));
        }
        const BatchSeed batch_seed{seed, static_cast<std::uint64_t>(epoch), first + (number * stride)};
        return fetch(indices);
      };
    });
  }

  Producer pinning(Producer produce) const {
    if (target.is_cpu() || !options.pin_memory) return produce;
    return [produce = std::move(produce), gpu = target](std::size_t number) {
      // A new thread would otherwise open a context on GPU 0.
      const c10::DeviceGuard guard(gpu);
      ErasedBatch batch = produce(number);
      for (at::Tensor* tensor : batch.tensors) {
        if (tensor->is_cpu() && !tensor->is_sparse()) *tensor = tensor->pin_memory();
      }
      return batch;
    };
  }

  void move_to(std::int64_t new_epoch, std::size_t new_taken) {
    pass = nullptr;
    epoch = new_epoch;
    taken = new_taken;
  }

  DataSource source;
  LoaderOptions options;
  std::size_t job_rank = options.group.rank();
  std::size_t job_size = options.group.size();
  std::size_t batch_size = share_of_batch(options);
  std::size_t workers = share_of_workers(source, options.num_workers);
  c10::Device target = device();

  std::int64_t epoch = 0;
  std::size_t taken = 0;
  // An epoch and its number of batches.
  std::optional<std::pair<std::int64_t, std::size_t>> counted;
  std::vector<DataSource::Fetch> fetchers;
  // Empty between passes.
  std::function<ErasedBatch()> pass;
};

LoaderCore::LoaderCore(DataSource source, LoaderOptions options) {
  check(source, options);
  state_ = std::make_unique<State>(State{std::move(source), std::move(options)});
}

LoaderCore::LoaderCore(LoaderCore&&) noexcept = default;
LoaderCore& LoaderCore::operator=(LoaderCore&&) noexcept = default;
LoaderCore::~LoaderCore() = default;

std::int64_t LoaderCore::epoch() const { return state_->epoch; }
void LoaderCore::set_epoch(std::int64_t epoch) { state_->move_to(epoch, 0); }
std::size_t LoaderCore::batch_size() const { return state_->batch_size; }
std::size_t LoaderCore::num_workers() const { return state_->workers; }

std::size_t LoaderCore::size() const {
  State& self = *state_;
  if (self.source.open_stream) {
    if (!self.source.size) throw Error("this loader has no size(), because its stream has none");
    return StreamPlan::batches(*self.source.size, self.stream_sharding());
  }
  // Counting takes a whole order, and a progress line may ask at every step.
  if (!self.counted || self.counted->first != self.epoch) self.counted = {self.epoch, self.index_plan(true).batches()};
  return self.counted->second;
}

nlohmann::json LoaderCore::state() const { return {{"epoch", state_->epoch}, {"samples", state_->taken}}; }

void LoaderCore::load_state(const nlohmann::json& state) {
  state_->move_to(state.at("epoch").get<std::int64_t>(), state.at("samples").get<std::size_t>());
}

void LoaderCore::start() {
  State& self = *state_;
  if (self.pass) set_epoch(self.epoch + 1);
  auto producers = self.source.open_stream ? std::vector{self.stream_producer()} : self.map_producers();
  for (auto& producer : producers) producer = self.pinning(std::move(producer));
  if (self.workers == 0) {
    self.pass = [produce = producers.front(), number = std::size_t{0}]() mutable { return produce(number++); };
  } else {
    self.pass = [threads = std::make_shared<Prefetcher>(std::move(producers))] { return threads->next(); };
  }
}

std::shared_ptr<void> LoaderCore::next() {
  State& self = *state_;
  if (!self.pass) return nullptr;
  ErasedBatch batch;
  try {
    batch = self.pass();
  } catch (...) {
    self.pass = [] { return ErasedBatch(); };
    throw;
  }
  if (!batch.value) {
    set_epoch(self.epoch + 1);
    return nullptr;
  }
  self.taken += (self.source.open_stream ? batch.samples : self.batch_size) * self.job_size;
  if (!self.target.is_cpu() && self.options.to_device) {
    for (at::Tensor* tensor : batch.tensors)
      *tensor = tensor->to(self.target, tensor->scalar_type(), /*non_blocking=*/true);
  }
  return std::move(batch.value);
}

}  // namespace idist::detail
