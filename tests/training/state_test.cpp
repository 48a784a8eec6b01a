// Checkpoints, schedules and loggers.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/schedulers/step_lr.h>
#include <torch/optim/sgd.h>

#include <fstream>
#include <idist/training/checkpoint.hpp>
#include <idist/training/logger.hpp>
#include <idist/training/metrics.hpp>
#include <idist/training/mixed_precision.hpp>
#include <idist/training/random.hpp>
#include <idist/training/schedule.hpp>
#include <iostream>
#include <set>

#include "tests/training/checks.hpp"

namespace {

namespace fs = std::filesystem;
using idist::get_rank;
using Names = std::set<std::string>;

Names files_in(const fs::path& directory) {
  Names names;
  for (const auto& entry : fs::directory_iterator(directory)) names.insert(entry.path().filename());
  idist::barrier();
  return names;
}

std::string read(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void write(const fs::path& path, const std::string& bytes) {
  idist::one_rank_only([&] { std::ofstream(path, std::ios::binary) << bytes; }, 0, /*with_barrier=*/true);
}

// One of everything that a checkpoint can hold.
struct Run {
  explicit Run(const idist::CheckpointOptions& options) : checkpoint(options) {
    checkpoint.track("model", model).track("optimizer", optimizer).track("decay", decay).track("scaler", scaler);
    checkpoint.track("mean", mean).track("average", average).track("notes", notes).track("worst", worst);
  }

  void step() {
    optimizer.zero_grad();
    const torch::Tensor input = torch::arange(6.0).view({3, 2}).square().to(idist::device());
    scaler.scale(model(input).sin().sum()).backward();
    scaler.step(optimizer);
    scaler.update();
    decay.step();
    mean.update(torch::rand({}));
    average = average.defined() ? average.to(idist::device()).lerp(model->weight.detach(), 0.5)
                                : model->weight.detach().clone();
    notes.emplace_back("\xff is no UTF-8");
    worst = std::numeric_limits<double>::infinity();
  }

  torch::nn::BatchNorm1d model = on_device(torch::nn::BatchNorm1d(2));
  torch::optim::Adam optimizer{model->parameters(), 0.1};
  torch::optim::StepLR decay{optimizer, 2, 0.5};
  idist::GradScaler scaler{{.init_scale = 4, .growth_interval = 2}};
  idist::Mean mean;
  torch::Tensor average;
  std::vector<std::string> notes;
  double worst = 0;
  idist::Checkpoint checkpoint;
};

void check_same(const Run& left, const Run& right) {
  // One of them may come from the sample, which a CPU computed.
  const double rounding = idist::device().is_cpu() ? 1e-6 : 1e-4;
  CHECK(distance(left.model->parameters(), right.model->parameters()) < rounding);
  CHECK(distance(left.model->buffers(), right.model->buffers()) < 1e-4);
  CHECK(distance(left.average, right.average) < rounding);
  CHECK(left.scaler.get_scale() == right.scaler.get_scale());
  CHECK(std::abs(left.mean.compute() - right.mean.compute()) < 1e-12);
  CHECK(left.notes == right.notes);
  CHECK(left.worst == right.worst);
}

TEST_CASE("a resumed run goes on as the unbroken one does, with each rank's random numbers", "[state]") {
  idist::manual_seed(get_rank());
  Run unbroken({.directory = "resume/nested"});
  CHECK_FALSE(unbroken.checkpoint.resume());
  for (int step = 0; step < 6; ++step) {
    if (step == 3) CHECK(unbroken.checkpoint.save(step) == "resume/nested/checkpoint_3.pt");
    unbroken.step();
  }

  // The samples pin the formats: they were written by the line above.
  for (const char* directory : {"resume/nested", "version1", "version2"}) {
    Run resumed({.directory = directory});
    CHECK(resumed.checkpoint.resume() == 3);
    // XLA's batch norm keeps the biased variance, so it ends otherwise than a run that began on a CPU.
    if (idist::device().is_xla() && std::string_view(directory).starts_with("version")) continue;
    for (int step = 3; step < 6; ++step) resumed.step();
    check_same(resumed, unbroken);
  }
}

TEST_CASE("the device's random numbers go on from a checkpoint", "[state]") {
  idist::manual_seed(get_rank());
  torch::rand({5}, idist::device());
  idist::Checkpoint checkpoint({.directory = "generator"});
  checkpoint.save(1);
  const torch::Tensor drawn = torch::rand({5}, idist::device());
  CHECK(checkpoint.resume() == 1);
  CHECK(torch::rand({5}, idist::device()).equal(drawn));
}

TEST_CASE("a checkpoint loads on more ranks and on fewer, from a folder that only the first can see", "[state]") {
  const idist::Group two = first_ranks(2);
  const fs::path directory = get_rank() == 0 ? "sizes" : "elsewhere";
  idist::manual_seed(get_rank());
  torch::nn::Linear saved = on_device(torch::nn::Linear(2, 2)), loaded = on_device(torch::nn::Linear(2, 2));
  if (two.is_member()) idist::Checkpoint({.directory = directory, .group = two}).track("model", saved).save(1);
  CHECK(idist::Checkpoint({.directory = directory}).track("model", loaded).resume() == 1);
  CHECK(loaded->weight.equal(idist::broadcast(saved->weight.detach().clone())));
  CHECK(std::get<0>(at::_unique(idist::all_gather(torch::rand({})))).numel() == 4);

  idist::Checkpoint({.directory = directory}).track("model", loaded).save(2);
  if (two.is_member())
    CHECK(idist::Checkpoint({.directory = directory, .group = two}).track("model", saved).resume() == 2);
  CHECK_FALSE(fs::exists("elsewhere"));
}

TEST_CASE("the last two and the best two stay, and other files are left alone", "[state]") {
  int value = 0;
  idist::Checkpoint checkpoint({.directory = "keep"});
  checkpoint.track("value", value).save(8);
  for (const char* name : {"checkpoint_1.pt.bak", "checkpoint_old_1.pt", "checkpoint_5.pt.123.partial"})
    write(fs::path("keep") / name, "");
  for (const int step : {9, 10, 11}) checkpoint.save(step);
  for (const double score : {0.5, -1.0, 0.75, std::nan(""), 0.25, 0.5}) {
    ++value;
    CHECK(checkpoint.save_if_best(value, score).has_value() == (value <= 3));
  }
  CHECK(files_in("keep") == Names{"checkpoint_1.pt.bak", "checkpoint_old_1.pt", "checkpoint_10.pt", "checkpoint_11.pt",
                                  "checkpoint_1_score=0.5.pt", "checkpoint_3_score=0.75.pt"});
  CHECK(checkpoint.load(*checkpoint.best()) == 3);
  CHECK(value == 3);
  write(*checkpoint.best(), "cut short");
  CHECK(checkpoint.load(*checkpoint.best()) == 1);

  checkpoint.save(10);
  CHECK(files_in("keep").contains("checkpoint_11.pt.superseded"));
  CHECK(checkpoint.resume() == 10);
}

TEST_CASE("a writer that the job has overtaken leaves the newer files alone", "[state]") {
  // Asked for its state in the middle of a save, this plays the writer that took over meanwhile.
  struct Successor {
    static int state() {
      if (get_rank() != 0) return 0;
      fs::create_directory("overtaken");
      for (const char* name : {"overtaken/checkpoint_9.pt", "overtaken/checkpoint_12.pt.1.partial"})
        std::ofstream{name};
      return 0;
    }
    static void load_state(const nlohmann::json& /*state*/) {}
  } successor;
  idist::Checkpoint({.directory = "overtaken"}).track("successor", successor).save(3);
  for (const char* name : {"checkpoint_3.pt", "checkpoint_9.pt", "checkpoint_12.pt.1.partial"}) {
    CHECK(fs::exists(fs::path("overtaken") / name));
  }
}

TEST_CASE("any damage is found, and the checkpoint before it is used", "[state]") {
  int value = 1;
  idist::Checkpoint checkpoint({.directory = "damage"});
  checkpoint.track("value", value).save(1);
  value = 2;
  const fs::path last = checkpoint.save(2);
  const std::string whole = read(last);
  idist::barrier();

  std::vector<std::string> damaged{"", whole.substr(0, whole.size() / 2), whole + "x", std::string(whole.size(), '\0')};
  for (std::size_t part = 0; part <= 20; ++part) damaged.emplace_back(whole)[(whole.size() - 1) * part / 20] ^= 4;
  for (const std::string& bytes : damaged) {
    write(last, bytes);
    CHECK_THROWS_WITH(checkpoint.load(last), ContainsSubstring("damage/checkpoint_2.pt is damaged"));
    value = 0;
    CHECK(checkpoint.resume() == 1);
    CHECK(value == 1);
  }
  CHECK(files_in("damage") == Names{"checkpoint_1.pt", "checkpoint_2.pt.corrupt"});

  write("damage/checkpoint_1.pt", "");
  CHECK_THROWS_AS(checkpoint.resume(), idist::CheckpointError);
  CHECK(files_in("damage").contains("checkpoint_1.pt"));
}

TEST_CASE("a checkpoint that does not fit names what differs, and changes nothing", "[state]") {
  torch::nn::Linear saved(2, 3), wider(2, 4), unbiased(torch::nn::LinearOptions(2, 3).bias(false));
  const fs::path path = idist::Checkpoint({.directory = "fit"}).track("model", saved).save(1);
  const auto load = [&](const char* name, auto& object, const fs::path& from) {
    idist::Checkpoint({}).track(name, object).load(from);
  };
  const torch::Tensor before = unbiased->weight.clone();
  CHECK_THROWS_WITH(load("model", wider, path),
                    ContainsSubstring("'weight' of 'model' is Float[3, 2] in the file, but Float[4, 2] here"));
  CHECK_THROWS_WITH(load("model", unbiased, path), ContainsSubstring("the file has 'bias'"));
  CHECK(unbiased->weight.equal(before));
  CHECK_THROWS_WITH(load("teacher", saved, path), ContainsSubstring("has no 'teacher'"));
  CHECK_THROWS_WITH(load("model", saved, "absent.pt"), ContainsSubstring("absent.pt: No such file"));
  CHECK_THROWS_WITH(load("model", saved, "version3.pt"), ContainsSubstring("format version 3"));
}

TEST_CASE("a load that fails halfway leaves every tracked object as it was", "[state]") {
  Run later({.directory = "halfway"});
  for (int step = 0; step < 4; ++step) later.step();
  std::string text = "no number";
  torch::Tensor sparse = torch::eye(2).to_sparse(), dense = torch::eye(2);
  torch::optim::Adam of_two({torch::ones({1}), torch::ones({1})});
  later.checkpoint.track("x_text", text).track("x_tensor", sparse).track("x_optimizer", of_two).save(4);

  int number = 5;
  const torch::Tensor weight = torch::ones({1}, torch::requires_grad());
  torch::optim::Adam of_one({weight});
  weight.sum().backward();
  of_one.step();
  const auto check_with = [&](const std::string& name, auto& misfit) {
    Run untouched({}), failed({.directory = "halfway"});
    const auto step_both = [&] {
      for (Run* run : {&untouched, &failed}) {
        idist::manual_seed(get_rank());
        run->step();
      }
    };
    step_both();
    CHECK_THROWS_WITH(failed.checkpoint.track(name, misfit).resume(), ContainsSubstring("'" + name + "'"));
    for (int step = 0; step < 3; ++step) step_both();
    check_same(failed, untouched);
  };
  check_with("x_optimizer", of_one);
  CHECK(of_one.state().size() == 1);
  check_with("x_text", number);
  CHECK(number == 5);
  check_with("x_tensor", dense);
}

// Run by the tests that kill it, or let it fill a disk. Each file is 1 MB larger than the last, up to 4 MB.
TEST_CASE("saving goes on for ever", "[writer]") {
  torch::Tensor data;
  idist::Checkpoint checkpoint({.directory = "writer", .keep = 1});
  std::int64_t step = checkpoint.track("data", data).resume().value_or(0);
  if (step > 0) REQUIRE(data.eq(step).all().item<bool>());
  std::cout << "resumed " << step << '\n' << std::flush;
  for (;;) {
    ++step;
    data = torch::full({std::min<std::int64_t>(step, 4) << 17}, step, torch::kLong);
    checkpoint.save(step);
    std::cout << "saved " << step << '\n' << std::flush;
  }
}

TEST_CASE("the rate follows its milestones, and a restored schedule sets it", "[state]") {
  torch::optim::Adam optimizer({torch::zeros({1})}, 9);
  const auto rate = [&] { return optimizer.param_groups().front().options().get_lr(); };
  idist::PiecewiseLinear schedule(optimizer, {{1, 0}, {3, 4}, {4, 3}, {4, 2}, {6, 1}});
  std::vector<double> rates;
  for (int step = 0; step < 8; ++step, schedule.step()) rates.push_back(rate());
  CHECK(rates == std::vector<double>{0, 0, 2, 4, 2, 1.5, 1, 1});

  schedule.set_step(3);
  const nlohmann::json state = schedule.state();
  idist::PiecewiseLinear(optimizer, {{0, 0}, {6, 1}}).load_state(state);
  CHECK(rate() == 0.5);
  CHECK_THROWS_AS(idist::PiecewiseLinear(optimizer, {{2, 0}, {1, 1}}), idist::Error);
}

TEST_CASE("schedules keep the ratios of the groups' rates", "[state]") {
  torch::optim::SGD optimizer({torch::zeros({1})}, 1);
  optimizer.add_param_group({{torch::zeros({1})}, std::make_unique<torch::optim::SGDOptions>(0.25)});
  const auto rate = [&](int group) { return optimizer.param_groups()[group].options().get_lr(); };
  idist::PiecewiseLinear linear(optimizer, {{0, 0}, {2, 4}});
  idist::WarmupCosine cosine(optimizer, {.warmup_steps = 2, .total_steps = 6, .final_ratio = 0.2});
  linear.step();
  CHECK(std::pair(rate(0), rate(1)) == std::pair(2.0, 0.5));
  // As LinearLR and then CosineAnnealingLR give them in Python.
  for (const double expected : {0.5, 1.0, 0.8828427, 0.6, 0.3171573, 0.2, 0.2}) {
    cosine.step();
    CHECK(std::abs(rate(0) - expected) < 1e-7);
    CHECK(rate(1) == rate(0) / 4);
  }
  torch::optim::SGD resumed({torch::zeros({1})}, 1);
  idist::WarmupCosine again(resumed, {.warmup_steps = 2, .total_steps = 6, .final_ratio = 0.2});
  resumed.add_param_group({{torch::zeros({1})}, std::make_unique<torch::optim::SGDOptions>(rate(1))});
  again.load_state(cosine.state());
  CHECK(resumed.param_groups()[1].options().get_lr() == rate(1));
  CHECK_THROWS_WITH(idist::WarmupCosine(optimizer, {}), ContainsSubstring("total_steps"));
}

TEST_CASE("one rank logs, unless all are asked to", "[state]") {
  const std::string file = "log_" + std::to_string(get_rank());
  idist::setup_logger("one", {.file = file, .pattern = "%n %v"})->info("{}", 1);
  idist::setup_logger("all", {.rank = std::nullopt, .file = file, .pattern = "%n %v"})->info("{}", 2);
  CHECK(read(file) == (get_rank() == 0 ? "one 1\nall[" : "all[") + std::to_string(get_rank()) + "] 2\n");
}

}  // namespace
