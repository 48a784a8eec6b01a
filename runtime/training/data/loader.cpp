#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/training/detail/dataset.hpp>
#include <idist/training/detail/loader_core.hpp>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/collectives/lazy_device.hpp"
#include "runtime/supervision/warning.hpp"
#include "runtime/training/data/epoch.hpp"
#include "runtime/training/data/gathering.hpp"
#include "runtime/training/data/prefetcher.hpp"
#include "runtime/training/data/random.hpp"
#include "runtime/training/data/running_pass.hpp"
#include "runtime/training/replicas/membership.hpp"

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

std::size_t batch_of_job(const DataSource& source, const LoaderOptions& options) {
  const auto ranks = static_cast<std::size_t>(options.group.size());
  if (source.has_batch_sampler) return ranks;
  if (options.batch_size >= ranks) return options.batch_size;
  // The size of an exact loader's batches changes no result.
  if (!options.exact && options.group.rank() == 0) {
    warn(c10::str("batch_size ", options.batch_size, " is less than the ", ranks,
                  " ranks; each takes that many, which makes ", options.batch_size * ranks));
  }
  return options.batch_size * ranks;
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
                         "; give auto_dataloader a collate function"));
  }
  return samples.front().defined() ? at::stack(samples) : at::Tensor();
}

struct LoaderCore::State {
  using Producer = Prefetcher::Producer;

  // A pass that has not reached its end, also if it has thrown.
  struct Pass {
    std::function<ErasedBatch()> next;
    std::unique_ptr<RunningPass> running;
  };

  std::size_t rank() const { return options.presharded ? 0 : job_rank; }
  std::size_t world_size() const { return options.presharded ? 1 : job_size; }
  // Of a source that is divided among `ranks`.
  std::size_t batch_among(std::size_t ranks) const { return ranks == job_size ? job_batch : batch_size * ranks; }
  Sharding stream_sharding() const {
    return {rank(), world_size(), batch_among(world_size()), options.exact, options.drop_last};
  }
  // `taken` counts the whole job's samples, of which such a source has seen its part.
  std::size_t skipped(std::size_t ranks) const { return taken * batch_among(ranks) / job_batch; }
  double nominal_weight() const { return static_cast<double>(batch_size * job_size) / static_cast<double>(job_batch); }
  bool has_seeded_order() const { return options.shuffle || source.order; }

  EpochOrder order(std::int64_t of_epoch) const {
    if (source.order) return source.order(of_epoch, batch_among(world_size()));
    return {permutation(*source.size, options.shuffle, options.seed + of_epoch), rank(), world_size(), options.exact};
  }

  // Enough of an order to tell it from another, and none of what is repeated to even out the ranks.
  std::vector<std::size_t> head_of(const EpochOrder& all) const {
    constexpr std::size_t most = 8;
    const std::size_t size = options.presharded ? 0 : std::min({most, all.indices.size(), source.size.value_or(most)});
    return {all.indices.data(), all.indices.data() + size};
  }

  IndexPlan index_plan(EpochOrder all, bool from_start) const {
    const std::size_t ranks = all.world_size;
    return {std::move(all), from_start ? 0 : skipped(ranks), batch_among(ranks),
            options.drop_last && !source.has_batch_sampler};
  }

  Producer stream_producer() const {
    const std::uint64_t seed = options.seed + (options.presharded ? std::uint64_t{job_rank} << 32 : 0);
    return [plan = std::make_shared<StreamPlan>(source.open_stream(), source.size, skipped(world_size()),
                                                stream_sharding(), seed, epoch),
            of_job = job_batch, of_source = batch_among(world_size()), weight = nominal_weight()](std::size_t) {
      ErasedBatch batch = plan->next();
      batch.taken = divide_up(batch.taken * of_job, of_source);
      batch.weight = weight;
      return batch;
    };
  }

  std::vector<Producer> map_producers(RunningPass& running) {
    while (fetchers.size() < std::max<std::size_t>(workers, 1)) fetchers.push_back(source.open_map(workers > 1));
    EpochOrder all = order(epoch);
    const std::size_t ranks = all.world_size;
    head = head_of(all);
    if (has_seeded_order() && ranks == job_size) {
      // With unequal shares, ranks may well be in different epochs.
      running.claim_order(
          c10::str("the loader of ", all.indices.size(), " samples", all.exact ? c10::str(" in epoch ", epoch) : ""),
          all.indices);
    }
    const auto plan = std::make_shared<const IndexPlan>(index_plan(std::move(all), false));
    return c10::fmap(fetchers, [&](const DataSource::Fetch& fetch) -> Producer {
      return [fetch, plan, size = source.size, seed = options.seed, epoch = epoch, rank = job_rank, of_job = job_batch,
              of_source = batch_among(ranks), weight = options.presharded ? nominal_weight() : 1](std::size_t number) {
        if (number >= plan->batches()) return ErasedBatch();
        const IndexPlan::Batch planned = plan->batch(number);
        if (const std::size_t largest = std::ranges::max(planned.indices); size && largest >= *size) {
          throw Error(c10::str("the sampler gave index ", largest, ", but the dataset has ", *size, " samples"));
        }
        const BatchSeed batch_seed{seed, static_cast<std::uint64_t>(epoch),
                                   divide_up(planned.begin * of_job, of_source) + rank};
        ErasedBatch batch = fetch(planned.indices);
        for (const std::size_t index : planned.indices) batch.origins.emplace_back(index, 1);
        batch.taken = divide_up(planned.end * of_job, of_source);
        batch.weight = weight * planned.weight;
        return batch;
      };
    });
  }

  // Returns how the loader that saved `state` ordered its samples otherwise, or nothing.
  std::string other_order(const nlohmann::json& state) const {
    const nlohmann::json own = identity();
    // Other shards of the data have other sizes, and their samples cannot be told apart anyway.
    if (options.presharded && state.value("ranks", job_size) != job_size) return {};
    for (const char* key : {"size", "seed"}) {
      if (!state.contains(key) || state[key] == own[key]) continue;
      const auto text = [](const nlohmann::json& value) { return value.is_null() ? "none" : value.dump(); };
      return c10::str("the ", key, " was ", text(state[key]), ", and is ", text(own[key]), " now");
    }
    if (!state.contains("head") || source.open_stream) return {};
    const std::vector<std::size_t> theirs = state["head"], mine = head_of(order(state.at("epoch")));
    const auto [here, there] = std::ranges::mismatch(mine, theirs);
    return here == mine.end() || there == theirs.end() ? "" : "the sampler gives another order now";
  }

  nlohmann::json identity() const {
    return {{"size", source.size ? nlohmann::json(*source.size) : nullptr},
            {"seed", has_seeded_order() ? nlohmann::json(options.seed) : nullptr}};
  }

  Producer pinning(Producer produce) const {
    if (target.is_cpu() || is_lazy(target) || !options.pin_memory) return produce;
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
    pass.reset();
    epoch = new_epoch;
    taken = new_taken;
  }

  DataSource source;
  LoaderOptions options;
  std::size_t job_rank = options.group.rank();
  std::size_t job_size = options.group.size();
  std::size_t job_batch = batch_of_job(source, options);
  std::size_t batch_size = share_of(job_batch, job_rank, job_size);
  std::size_t workers = share_of_workers(source, options.num_workers);
  c10::Device target = device();
  bool was_made_in_job = check_joined("auto_dataloader");

  std::int64_t epoch = 0;
  std::size_t taken = 0;
  std::vector<std::size_t> head;
  // Whether anything could resume from its position, and so must see what this loader goes on to give.
  bool goes_on = false;
  // An epoch and its number of batches.
  std::optional<std::pair<std::int64_t, std::size_t>> counted;
  std::vector<DataSource::Fetch> fetchers;
  std::optional<Pass> pass;
  // What load_state() has ended, and its position, in case the load is undone.
  std::optional<Pass> ended_pass;
  std::pair<std::int64_t, std::size_t> ended_at;
  Origins origins;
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
  if (!self.counted || self.counted->first != self.epoch)
    self.counted = {self.epoch, self.index_plan(self.order(self.epoch), true).batches()};
  return self.counted->second;
}

at::Tensor LoaderCore::gather(const at::Tensor& rows) const {
  return gather_in_order(rows, state_->origins, state_->options.presharded, state_->options.group);
}

at::Tensor LoaderCore::gather(const std::vector<at::Tensor>& batches) const {
  return gather(batches.empty() ? at::Tensor() : at::cat(batches));
}

void LoaderCore::on_tracked(Tracked& tracked) {
  state_->goes_on = true;
  tracked.may_differ = state_->options.presharded;
}

nlohmann::json LoaderCore::state() const {
  State& self = *state_;
  self.goes_on = true;
  nlohmann::json state = self.identity();
  state.update({{"epoch", self.epoch}, {"samples", self.taken}});
  if (self.options.presharded) state["ranks"] = self.job_size;
  if (self.taken > 0 && !self.head.empty()) state["head"] = self.head;
  return state;
}

void LoaderCore::load_state(const nlohmann::json& state) {
  State& self = *state_;
  const std::pair position(state.at("epoch").get<std::int64_t>(), state.at("samples").get<std::size_t>());
  if (const std::string change = self.other_order(state); !change.empty()) {
    if (position.second > 0) {
      throw Error("the loader stopped within an epoch, whose rest it cannot find, since " + change +
                  "; make it as before, or leave it out of the load and call set_epoch()");
    }
    if (self.job_rank == 0) warn("the loader goes on with the next epoch, although " + change);
  }
  self.goes_on = true;
  self.head = state.value("head", std::vector<std::size_t>());
  std::optional<State::Pass> earlier = std::exchange(self.ended_pass, std::exchange(self.pass, std::nullopt));
  if (std::exchange(self.ended_at, {self.epoch, self.taken}) == position) self.pass = std::move(earlier);
  std::tie(self.epoch, self.taken) = position;
}

void LoaderCore::start() {
  State& self = *state_;
  check_made_in_job(self.was_made_in_job, "auto_dataloader");
  self.ended_pass.reset();
  if (self.pass && !self.goes_on) set_epoch(self.epoch + 1);
  if (self.pass && self.pass->next) return;
  self.pass.reset();
  self.origins = {};
  auto running = std::make_unique<RunningPass>(self.options.group.ranks());
  auto producers = self.source.open_stream ? std::vector{self.stream_producer()} : self.map_producers(*running);
  for (auto& producer : producers) producer = self.pinning(std::move(producer));
  self.pass = State::Pass{.running = std::move(running)};
  if (self.workers == 0) {
    self.pass->next = [produce = producers.front(), number = std::size_t{0}]() mutable { return produce(number++); };
  } else {
    self.pass->next = [threads = std::make_shared<Prefetcher>(std::move(producers))] { return threads->next(); };
  }
}

std::shared_ptr<void> LoaderCore::next() {
  State& self = *state_;
  self.ended_pass.reset();
  if (!self.pass) return nullptr;
  mark_step();
  ErasedBatch batch;
  try {
    if (self.pass->next) batch = self.pass->next();
  } catch (...) {
    self.pass->next = nullptr;
    throw;
  }
  if (!batch.value) {
    set_epoch(self.epoch + 1);
    return nullptr;
  }
  self.taken = batch.taken;
  self.origins.add(batch.origins, /*may_be_endless=*/self.source.open_stream != nullptr);
  self.pass->running->on_batch(self.options.weigh_shares ? batch.weight : 1);
  if (!self.target.is_cpu() && self.options.to_device) {
    for (at::Tensor* tensor : batch.tensors)
      *tensor = tensor->to(self.target, tensor->scalar_type(), /*non_blocking=*/true);
  }
  return std::move(batch.value);
}

}  // namespace idist::detail
