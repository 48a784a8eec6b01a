// Samplers, loaders and metrics, and the example's augmentation.
#include <torch/data.h>

#include <fstream>
#include <idist/training/loader.hpp>
#include <idist/training/metrics.hpp>
#include <idist/training/random.hpp>
#include <nlohmann/json.hpp>
#include <set>

#include "apps/examples/train/dataset.hpp"
#include "tests/training/checks.hpp"

namespace {

namespace datasets = torch::data::datasets;
namespace samplers = torch::data::samplers;
using idist::get_rank;
using torch::data::Example;
using List = std::vector<std::int64_t>;

// Sample i has the target i, and random data.
struct Numbers : datasets::Dataset<Numbers> {
  explicit Numbers(std::size_t size, std::optional<std::size_t> broken = {}) : count(size), unreadable(broken) {}
  Example<> get(std::size_t index) override {
    if (index == unreadable) throw std::out_of_range("unreadable sample");
    return {torch::rand({2}, idist::batch_generator()), torch::tensor(static_cast<std::int64_t>(index))};
  }
  std::optional<std::size_t> size() const override { return count; }
  std::size_t count;
  std::optional<std::size_t> unreadable;
};

// Never ends by itself.
struct Counter : datasets::StreamDataset<Counter> {
  explicit Counter(std::size_t size) : count(size) {}
  std::vector<Example<>> get_batch(std::size_t samples) override {
    std::vector<Example<>> batch;
    while (batch.size() < samples) batch.emplace_back(torch::zeros({}), torch::tensor(next++));
    return batch;
  }
  std::optional<std::size_t> size() const override { return count; }
  std::size_t count;
  std::int64_t next = 0;
};

// Does not know its size.
struct Rewinding : datasets::StatefulDataset<Rewinding> {
  explicit Rewinding(std::size_t size) : source(size) {}
  std::optional<std::vector<Example<>>> get_batch(std::size_t samples) override {
    const std::size_t left = source.count - source.next;
    return left == 0 ? std::nullopt : std::optional(source.get_batch(std::min(samples, left)));
  }
  std::optional<std::size_t> size() const override { return std::nullopt; }
  void reset() override { source.next = 0; }
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}
  Counter source;
};

template <class Loader>
List targets(Loader&& loader, int most_batches = -1) {
  List all;
  for (auto& batch : loader) {
    for (const torch::Tensor& target : batch.target.unbind()) all.push_back(target.item<std::int64_t>());
    if (--most_batches == 0) break;
  }
  return all;
}

List sorted_union(const List& mine, const idist::Group& group = {}) {
  List all;
  for (const List& part : idist::all_gather(mine, group)) all.insert(all.end(), part.begin(), part.end());
  std::ranges::sort(all);
  return all;
}

List upto(std::int64_t end) {
  List all(end);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

TEST_CASE("an exact loader counts each sample once, also where a rank has none", "[data]") {
  for (const auto& [samples, ranks] : {std::pair{10, 1}, {10, 3}, {10, 4}, {2, 4}}) {
    const idist::Group group = first_ranks(ranks);
    if (!group.is_member()) continue;
    const idist::LoaderOptions options{.batch_size = 8, .exact = true, .num_workers = 1, .group = group};
    auto loader = idist::auto_dataloader(Numbers(samples), options);
    idist::Accuracy accuracy(group);
    idist::Mean mean(group);
    std::size_t batches = 0;
    for (auto& batch : loader) {
      accuracy.update(torch::one_hot(batch.target.clamp_max(0), 10), batch.target);
      mean.update(batch.target.to(torch::kDouble).mean(), batch.target.size(0));
      ++batches;
    }
    CHECK(batches == loader.size());
    CHECK(accuracy.count() == samples);
    CHECK(accuracy.compute() == 1.0 / samples);
    CHECK(std::abs(mean.compute() - ((samples - 1) / 2.0)) < 1e-12);

    CHECK(sorted_union(targets(idist::auto_dataloader(Counter(samples), options)), group) == upto(samples));
    CHECK(sorted_union(targets(idist::auto_dataloader(Rewinding(samples), options)), group) == upto(samples));
    CHECK(sorted_union(targets(idist::auto_dataloader(Numbers(samples), samplers::RandomSampler(samples), options)),
                       group) == upto(samples));
  }
}

TEST_CASE("each epoch has a new order, and a second run repeats them", "[data]") {
  auto loader = idist::auto_dataloader(Numbers(40), {.batch_size = 8, .shuffle = true, .seed = 3});
  auto again = idist::auto_dataloader(Numbers(40).map(torch::data::transforms::Stack<>()),
                                      {.batch_size = 8, .shuffle = true, .seed = 3});
  std::vector<List> epochs;
  for (int epoch = 0; epoch < 3; ++epoch) {
    CHECK(loader.epoch() == epoch);
    epochs.push_back(targets(loader));
    CHECK(targets(again) == epochs.back());
    CHECK(sorted_union(epochs.back()) == upto(40));
    idist::DistributedSampler sampler(40, {.seed = 3});
    sampler.set_epoch(epoch);
    CHECK(std::ranges::equal(sampler.indices(), epochs.back(),
                             [](auto left, auto right) { return std::cmp_equal(left, right); }));
  }
  CHECK(std::set(epochs.begin(), epochs.end()).size() == 3);

  loader.set_epoch(1);
  CHECK(targets(loader, 1).front() == epochs[1].front());
  CHECK(targets(loader) == epochs[2]);
}

TEST_CASE("batch size and workers are divided among the ranks", "[data]") {
  const auto shares = [](std::size_t batch_size, std::size_t workers) {
    const auto loader = idist::auto_dataloader(Numbers(100), {.batch_size = batch_size, .num_workers = workers});
    return std::pair{loader.batch_size(), loader.num_workers()};
  };
  CHECK(shares(32, 0) == std::pair<std::size_t, std::size_t>{8, 0});
  CHECK(shares(11, 5) == std::pair<std::size_t, std::size_t>{get_rank() < 3 ? 3 : 2, 2});
  CHECK(shares(3, 3) == std::pair<std::size_t, std::size_t>{3, 3});
}

TEST_CASE("for training, all ranks get equally many batches", "[data]") {
  for (const std::size_t samples : {0, 1, 7, 8, 13, 23}) {
    for (const bool drop_last : {false, true}) {
      CAPTURE(samples, drop_last);
      const auto count = [](auto& loader) { return static_cast<std::size_t>(std::ranges::distance(loader)); };
      const idist::LoaderOptions options{.batch_size = 8, .drop_last = drop_last};
      auto map = idist::auto_dataloader(Numbers(samples), options);
      auto stream = idist::auto_dataloader(Counter(samples), options);
      auto stateful = idist::auto_dataloader(Rewinding(samples).map(torch::data::transforms::Stack<>()), options);
      CHECK(count(map) == (drop_last ? (samples + 3) / 4 / 2 : (samples + 7) / 8));
      CHECK(count(map) == map.size());
      CHECK(count(stream) == (samples + (drop_last ? 0 : 7)) / 8);
      CHECK(count(stream) == stream.size());
      CHECK(count(stateful) == stream.size());
      CHECK(targets(stateful) == targets(stream));
    }
  }
}

TEST_CASE("batches arrive on the device, or else pinned for it", "[data]") {
  for (const std::size_t workers : {0, 2}) {
    auto moved = idist::auto_dataloader(Numbers(8), {.batch_size = 8, .num_workers = workers});
    auto kept = idist::auto_dataloader(Numbers(8), {.batch_size = 8, .num_workers = workers, .to_device = false});
    const Example<> there = *moved.begin(), here = *kept.begin();
    CHECK(there.data.device() == idist::device());
    CHECK(there.target.device() == idist::device());
    CHECK(here.data.equal(there.data.cpu()));
    CHECK(here.data.is_pinned() == idist::device().is_cuda());
  }
}

TEST_CASE("a presharded dataset is yielded whole", "[data]") {
  const idist::LoaderOptions options{.batch_size = 8, .presharded = true};
  CHECK(targets(idist::auto_dataloader(Numbers(get_rank()), options)) == upto(get_rank()));
  auto stream = idist::auto_dataloader(Rewinding(5), options);
  targets(stream, 1);
  stream.load_state(stream.state());
  CHECK(targets(stream) == List{2, 3, 4});
}

TEST_CASE("threads change neither the order nor the random numbers", "[data]") {
  const auto data = [](std::size_t workers) {
    auto loader = idist::auto_dataloader(Numbers(50), {.batch_size = 8, .shuffle = true, .num_workers = workers});
    std::vector<torch::Tensor> all;
    for (int epoch = 0; epoch < 2; ++epoch) {
      for (auto& batch : loader) all.push_back(batch.data);
    }
    return torch::cat(all);
  };
  const torch::Tensor alone = data(0);
  CHECK(data(3).equal(alone));
  const torch::Tensor drawn = idist::all_gather(alone).flatten();
  CHECK(std::get<0>(at::_unique(drawn)).numel() == drawn.numel());
}

TEST_CASE("a position taken on four ranks goes on with the rest on three", "[data]") {
  const idist::Group three = first_ranks(3);
  const auto check = [&](const auto& dataset, bool shuffle) {
    auto before = idist::auto_dataloader(dataset, {.batch_size = 12, .shuffle = shuffle, .num_workers = 2});
    before.set_epoch(2);
    List seen = targets(before, 2);
    if (three.is_member()) {
      auto after = idist::auto_dataloader(dataset, {.batch_size = 12, .shuffle = shuffle, .group = three});
      after.load_state(before.state());
      std::ranges::copy(targets(after), std::back_inserter(seen));
      CHECK(after.epoch() == 3);
    }
    CHECK(sorted_union(seen) == upto(48));
  };
  check(Numbers(48), true);
  check(Rewinding(48), false);
}

TEST_CASE("after a break, a loader whose position is saved goes on as a resumed one does", "[data]") {
  const auto check = [&](const auto& dataset, const idist::LoaderOptions& options) {
    auto live = idist::auto_dataloader(dataset, options), resumed = idist::auto_dataloader(dataset, options);
    List seen = targets(live, 2);
    resumed.load_state(live.state());
    const List rest = targets(live);
    CHECK(targets(resumed) == rest);
    CHECK(targets(resumed) == targets(live));
    seen.insert(seen.end(), rest.begin(), rest.end());
    CHECK(sorted_union(seen) == upto(44));
  };
  for (const std::size_t batch_size : {4, 11}) {
    check(Numbers(44), {.batch_size = batch_size, .shuffle = true, .num_workers = 2});
    check(Rewinding(44), {.batch_size = batch_size});
  }
}

TEST_CASE("a position within an epoch loads only into the same order", "[data]") {
  auto saved = idist::auto_dataloader(Numbers(40), {.batch_size = 8, .shuffle = true, .seed = 1});
  targets(saved, 1);
  auto reseeded = idist::auto_dataloader(Numbers(40), {.batch_size = 8, .shuffle = true, .seed = 2});
  auto longer = idist::auto_dataloader(Numbers(41), {.batch_size = 8, .shuffle = true, .seed = 1});
  auto sampled = idist::auto_dataloader(Numbers(40), samplers::SequentialSampler(40), {.batch_size = 8, .seed = 1});
  CHECK_THROWS_WITH(reseeded.load_state(saved.state()), ContainsSubstring("the seed was 1, and is 2 now"));
  CHECK_THROWS_WITH(longer.load_state(saved.state()), ContainsSubstring("the size was 40, and is 41 now"));
  CHECK_THROWS_WITH(sampled.load_state(saved.state()), ContainsSubstring("another order"));
  CHECK(reseeded.state()["samples"] == 0);

  targets(saved);
  longer.load_state(saved.state());
  CHECK(longer.epoch() == 1);
  longer.load_state({{"epoch", 3}, {"samples", 32}});  // as version 1 has it
  CHECK(targets(longer).size() == 3);
}

TEST_CASE("a load that is undone leaves a pass under way", "[data]") {
  auto loader = idist::auto_dataloader(Rewinding(16), {.batch_size = 4});
  List seen;
  for (auto& batch : loader) {
    const nlohmann::json before = loader.state();
    loader.load_state({{"epoch", 7}, {"samples", 0}});
    loader.load_state(before);
    seen.push_back(batch.target.item<std::int64_t>());
  }
  CHECK(sorted_union(seen) == upto(16));
}

// Gives batches of 5, 2 and 9, whatever it is asked for.
struct Buckets : samplers::Sampler<> {
  static std::vector<std::vector<std::size_t>> all() {
    return {{4, 3, 2, 1, 0}, {5, 6}, {7, 8, 9, 10, 11, 12, 13, 14, 15}};
  }
  void reset(std::optional<std::size_t> /*size*/) override { given = 0; }
  std::optional<std::vector<std::size_t>> next(std::size_t /*size*/) override {
    return given < 3 ? std::optional(all()[given++]) : std::nullopt;
  }
  void save(torch::serialize::OutputArchive& /*archive*/) const override {}
  void load(torch::serialize::InputArchive& /*archive*/) override {}
  std::size_t given = 0;
};

TEST_CASE("the batches that a sampler makes are the job's", "[data]") {
  const auto check = [](auto&& loader) {
    std::vector<List> batches;
    for (auto& batch : loader) {
      List mine;
      for (const torch::Tensor& target : batch.target.unbind()) mine.push_back(target.item<std::int64_t>());
      batches.push_back(sorted_union(mine));
    }
    CHECK(batches == std::vector<List>{{0, 1, 2, 3, 4}, {5, 5, 6, 6}, {7, 8, 9, 10, 11, 12, 13, 14, 15}});
  };
  check(idist::auto_dataloader(Numbers(16), Buckets(), {.batch_size = 8}));
  check(idist::auto_dataloader(Numbers(16), [](std::int64_t /*epoch*/) { return Buckets::all(); }));
  check(*torch::data::make_data_loader(Numbers(16).map(torch::data::transforms::Stack<>()),
                                       idist::DistributedProxySampler(Buckets()), 2));

  auto exact = idist::auto_dataloader(Numbers(16), Buckets(), {.batch_size = 8, .exact = true});
  List seen = targets(exact, 1);
  exact.load_state(exact.state());
  std::ranges::copy(targets(exact), std::back_inserter(seen));
  CHECK(sorted_union(seen) == upto(16));
}

TEST_CASE("a collate function makes each rank's batch", "[data]") {
  const auto count = [](const std::vector<Example<>>& examples) {
    return std::pair(examples.size(), examples.front().target);
  };
  auto map = idist::auto_dataloader(Numbers(8), {.batch_size = 8}, count);
  auto stream = idist::auto_dataloader(Rewinding(8), {.batch_size = 8}, count);
  const auto of_map = *map.begin(), of_stream = *stream.begin();
  CHECK(of_map.first == 2);
  CHECK(of_map.second.item<int>() == get_rank());
  CHECK(of_stream.second.item<int>() == 2 * get_rank());
  CHECK(of_stream.second.device() == idist::device());
}

TEST_CASE("gather gives each sample's row once, in the dataset's order", "[data]") {
  const auto check = [](auto&& loader, std::int64_t samples) {
    std::vector<torch::Tensor> rows;
    for (auto& batch : loader) rows.push_back(torch::stack({batch.target, -batch.target}, 1));
    const torch::Tensor all = loader.gather(rows).cpu();
    CHECK(all.equal(torch::stack({torch::arange(samples), -torch::arange(samples)}, 1)));
    CHECK_THROWS_WITH(loader.gather(torch::zeros({99})), ContainsSubstring("99 rows for the"));
  };
  for (const bool exact : {false, true}) {
    for (const int samples : {2, 23}) {
      check(idist::auto_dataloader(Numbers(samples), {.batch_size = 8, .shuffle = true, .exact = exact}), samples);
      check(idist::auto_dataloader(Rewinding(samples), {.batch_size = 6, .exact = exact}), samples);
    }
  }
}

TEST_CASE("a mean takes real weights and masks", "[data]") {
  idist::Mean mean;
  if (get_rank() < 2) mean.update(get_rank() == 0 ? 1.0 : 3.0, get_rank() == 0 ? 0.5 : 1.5);
  CHECK(mean.compute() == 2.5);
  mean.update(torch::tensor({7.0, std::nan("")}).to(idist::device()), torch::tensor({0.25, 0.0}));
  CHECK(mean.compute() == 4);
  CHECK(mean.count() == 3);
  CHECK_THROWS_WITH(mean.update(1.0, -1), ContainsSubstring("0 or more"));
}

TEST_CASE("accuracy leaves out padding, and finds the classes on either axis or asks", "[data]") {
  const torch::Tensor target = torch::tensor({{0, 2, -100}, {1, 1, -100}}).to(idist::device());
  const torch::Tensor predicted = torch::tensor({{0, 2, 1}, {1, 0, 0}}).to(idist::device());
  const auto accuracy_of = [&](const torch::Tensor& scores, idist::Accuracy accuracy) {
    accuracy.update(scores, target);
    return accuracy.compute();
  };
  const torch::Tensor wide = torch::one_hot(predicted, 5), square = torch::one_hot(predicted, 3);
  CHECK(accuracy_of(predicted, idist::Accuracy()) == 0.75);
  CHECK(accuracy_of(wide, idist::Accuracy()) == 0.75);
  CHECK(accuracy_of(wide.transpose(1, 2), idist::Accuracy()) == 0.75);
  CHECK(accuracy_of(square, idist::Accuracy({.class_axis = -1})) == 0.75);
  CHECK(accuracy_of(square.transpose(1, 2), idist::Accuracy({.class_axis = 1})) == 0.75);
  CHECK_THROWS_WITH(accuracy_of(square, idist::Accuracy()), ContainsSubstring("{.class_axis = -1}"));
  idist::Accuracy taught;
  taught.update(wide, target);
  CHECK(accuracy_of(square, taught) == 0.75);
}

TEST_CASE("LibTorch's own datasets and loader work with these classes", "[data]") {
  auto rows = idist::auto_dataloader(datasets::TensorDataset(torch::arange(8)), {.batch_size = 8});
  CHECK(rows.begin()->data.cpu().equal(torch::tensor({get_rank(), get_rank() + 4})));

  struct Reader : datasets::ChunkDataReader<Example<>> {
    using BatchType = ChunkType;
    ChunkType read_chunk(std::size_t chunk) override {
      Counter counter(5);
      counter.next = 5 * static_cast<std::int64_t>(chunk);
      return counter.get_batch(5);
    }
    std::size_t chunk_count() override { return 3; }
    void reset() override {}
  };
  using Chunks = datasets::ChunkDataset<Reader, samplers::SequentialSampler, samplers::SequentialSampler>;
  auto chunks = idist::auto_dataloader(
      datasets::make_shared_dataset<Chunks>(Reader(), samplers::SequentialSampler(0), samplers::SequentialSampler(0),
                                            datasets::ChunkDatasetOptions(1, 2)),
      {.batch_size = 8, .exact = true});
  for (int epoch = 0; epoch < 2; ++epoch) CHECK(sorted_union(targets(chunks)) == upto(15));

  const auto theirs = torch::data::make_data_loader(Numbers(20).map(torch::data::transforms::Stack<>()),
                                                    idist::DistributedSampler(20), 2);
  auto ours = idist::auto_dataloader(Numbers(20), idist::DistributedSampler(20), {.batch_size = 8});
  for (int epoch = 0; epoch < 2; ++epoch) CHECK(targets(*theirs) == targets(ours));
}

TEST_CASE("mistakes with loaders and metrics are errors that say so", "[data]") {
  CHECK_THROWS_AS(targets(idist::auto_dataloader(Numbers(40, 20 + get_rank()), {.batch_size = 4, .num_workers = 2})),
                  std::out_of_range);
  CHECK_THROWS_WITH(idist::auto_dataloader(Numbers(4), {.batch_size = 0}), ContainsSubstring("batch_size"));
  CHECK_THROWS_WITH(idist::auto_dataloader(Counter(4), {.shuffle = true}), ContainsSubstring("stream"));
  CHECK_THROWS_WITH(idist::auto_dataloader(Numbers(4), samplers::DistributedRandomSampler(4)),
                    ContainsSubstring("divided twice"));
  CHECK_THROWS_WITH(targets(idist::auto_dataloader(Numbers(4), samplers::SequentialSampler(8))),
                    ContainsSubstring("the dataset has 4 samples"));
  CHECK_THROWS_WITH(idist::Mean().compute(), ContainsSubstring("no sample"));
  CHECK_THROWS_WITH(idist::Accuracy().update(torch::rand({3, 1}), torch::zeros({3}, torch::kLong)),
                    ContainsSubstring("[3, 1]"));
}

// tests/training/compare_with_pytorch.py asks Python's samplers for the same.
TEST_CASE("the samplers' indices are recorded, and the proxy leaves the generator alone", "[data]") {
  nlohmann::json cases;
  const auto record = [&](const char* kind, idist::DistributedSampler&& sampler, int size,
                          const idist::SamplerOptions& options) {
    for (const int epoch : {0, 1, 7}) {
      sampler.set_epoch(epoch);
      cases.push_back({kind, size, options.shuffle, options.seed, options.drop_last, epoch, sampler.indices()});
    }
  };
  const torch::Tensor generator = at::detail::getDefaultCPUGenerator().get_state();
  for (const int size : {1, 2, 10, 16, 1001}) {
    for (const idist::SamplerOptions& options : std::vector<idist::SamplerOptions>{
             {}, {.shuffle = false}, {.seed = 543, .drop_last = true}, {.seed = (1ULL << 40) + 5}}) {
      record("plain", idist::DistributedSampler(size, options), size, options);
    }
  }
  CHECK(at::detail::getDefaultCPUGenerator().get_state().equal(generator));
  for (const int size : {1, 10, 1001}) {
    idist::DistributedProxySampler random(samplers::RandomSampler{size});
    const torch::Tensor before = at::detail::getDefaultCPUGenerator().get_state();
    record("random", std::move(random), size, {});
    record("sequential", idist::DistributedProxySampler(samplers::SequentialSampler(size)), size, {});
    CHECK(at::detail::getDefaultCPUGenerator().get_state().equal(before));
  }
  std::ofstream("samplers_" + std::to_string(get_rank()) + ".json") << cases;
}

TEST_CASE("the example's augmentation gives every crop of the padded image, mirrored or not", "[data]") {
  const torch::Tensor image = torch::randint(256, {3, 6, 6}, at::detail::createCPUGenerator(0), torch::kByte);
  const auto* pixels = image.const_data_ptr<std::uint8_t>();
  train::ImageDataset dataset({{3, 6, 6}, {pixels, pixels + image.numel()}, {7}}, {3, 6, 6}, /*augment=*/true);
  torch::manual_seed(0);
  const Example<> batch = dataset.get_batch(std::vector<std::size_t>(2000, 0));

  const torch::Tensor mean = torch::tensor({0.485, 0.456, 0.406}).view({3, 1, 1});
  const torch::Tensor deviation = torch::tensor({0.229, 0.224, 0.225}).view({3, 1, 1});
  const torch::Tensor padded = (torch::constant_pad_nd(image, {4, 4, 4, 4}) / 255.0 - mean) / deviation;
  const torch::Tensor crops = padded.unfold(1, 6, 1).unfold(2, 6, 1).flatten(1, 2).transpose(0, 1);
  const torch::Tensor views = torch::cat({crops, crops.flip(3)});
  const torch::Tensor matches = torch::cdist(batch.data.flatten(1), views.flatten(1), 1) < 1e-3;
  CHECK(matches.any(1).all().item<bool>());
  CHECK(matches.any(0).all().item<bool>());
  CHECK(batch.target.eq(7).all().item<bool>());
}

}  // namespace
