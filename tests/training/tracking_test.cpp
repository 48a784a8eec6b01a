// What a Checkpoint can track, and what it does where the ranks' states differ.
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>

#include "tests/training/net.hpp"

namespace {

using namespace net;
namespace optim = torch::optim;

TEST_CASE("each rank gets its own state back, whether or not the program said that it differs", "[state]") {
  struct Stage {
    explicit Stage(int seed) : number(seed), layer(2, 1 + get_rank()) {
      torch::manual_seed(seed);
      layer->reset_parameters();
      checkpoint.track("number", number)
          .track("layer", layer, {.per_rank = true})
          .track("only_" + std::to_string(get_rank()), only, {.per_rank = true});
    }
    int number, only = number;
    nn::Linear layer;
    idist::Checkpoint checkpoint{{.directory = "own"}};
  } saved(get_rank()), loaded(100);
  saved.checkpoint.save(1);
  loaded.checkpoint.resume();
  CHECK(std::pair(loaded.number, loaded.only) == std::pair(get_rank(), get_rank()));
  CHECK(loaded.layer->weight.equal(saved.layer->weight));

  const idist::Group two = first_ranks(2);
  if (!two.is_member()) return;
  const auto resume = [&](const idist::TrackOptions& options) {
    int number = 100;
    idist::Checkpoint({.directory = "own", .group = two}).track("number", number, options).resume();
    return number;
  };
  CHECK(resume({}) == 0);
  CHECK(resume({.per_rank = true, .optional = true}) == 100);
  CHECK_THROWS_WITH(resume({.per_rank = true}), ContainsSubstring("for each of 4 ranks, and there are 2 now"));
}

TEST_CASE("a save refuses replicas that have drifted apart, and keeps their buffers apart", "[state]") {
  auto model = idist::auto_model(nn::BatchNorm1d(5), {.ddp = {.broadcast_buffers = false}});
  model(share(0));
  const Tensor own_mean = model->running_mean.clone();
  idist::Checkpoint checkpoint({.directory = "drift"});
  checkpoint.track("model", model).save(1);
  if (get_rank() == 3) model->bias.detach()[2] += 0.01;
  CHECK_THROWS_WITH(checkpoint.save(2), ContainsSubstring("rank 0 and rank 3 differ in 'model.bias'"));
  model->running_mean.zero_();
  CHECK(checkpoint.resume() == 1);
  CHECK(model->running_mean.equal(own_mean));
}

TEST_CASE("a load that fails on one rank changes nothing on any", "[state]") {
  nn::Linear layer(2, 2), other(2, get_rank() == 2 ? 3 : 2);
  int number = 1;
  idist::Checkpoint({.directory = "one_rank"})
      .track("number", number)
      .track("layer", layer, {.per_rank = true})
      .save(1);
  number = 2;
  const Tensor before = other->weight.clone();
  CHECK_THROWS_WITH(idist::Checkpoint({.directory = "one_rank"}).track("number", number).track("layer", other).resume(),
                    ContainsSubstring("on rank 2, 'weight' of 'layer'"));
  CHECK(number == 2);
  CHECK(other->weight.equal(before));
}

TEST_CASE("an optimizer's state loads only into its own kind and parameters", "[state]") {
  Net net(0);
  optim::Adam saved({net.body->bias, net.branch->bias}, 0.1);
  take_steps(saved, 1, [&](int step) { return loss_of(net.forward(batch(step))); });
  idist::Checkpoint({.directory = "kinds"}).track("model", net).track("optimizer", saved).save(1);
  const auto load = [&](auto&& optimizer, const char* directory) {
    idist::Checkpoint checkpoint({.directory = directory});
    if (directory == std::string_view("kinds")) checkpoint.track("model", net);
    try {
      checkpoint.track("optimizer", optimizer).resume();
    } catch (const idist::CheckpointError& error) {
      CHECK(optimizer.state().empty());
      CHECK(optimizer.param_groups()[0].options().get_lr() == 7);
      return std::string(error.what());
    }
    return std::string();
  };
  CHECK(load(optim::Adam({net.body->bias, net.branch->bias}, 7), "kinds").empty());
  CHECK_THAT(load(optim::Adam({net.branch->bias, net.body->bias}, 7), "kinds"),
             ContainsSubstring("was 'model.body.bias' [8], and is 'model.branch.bias'"));
  CHECK_THAT(load(optim::AdamW({net.body->bias, net.branch->bias}, 7), "kinds"),
             ContainsSubstring("Adam, and not AdamW"));
  CHECK_THAT(load(optim::LBFGS({net.body->bias, net.branch->bias}, 7), "kinds"), ContainsSubstring("another kind"));
  CHECK_THAT(load(optim::Adam({net.body->bias, net.branch->bias}, 7), "version1"),
             ContainsSubstring("one was Float[2], and is Float[8]"));
  CHECK_THAT(load(optim::SGD({net.body->bias, net.branch->bias}, 7), "version1"),
             ContainsSubstring("another kind") && !ContainsSubstring("ASSERT"));
}

TEST_CASE("an optimizer of the program's own keeps what it saves itself", "[state]") {
  struct Counting : optim::SGD {
    using SGD::SGD;
    void save(torch::serialize::OutputArchive& archive) const override { archive.write("count", c10::IValue(count)); }
    void load(torch::serialize::InputArchive& archive) override {
      c10::IValue value;
      archive.read("count", value);
      count = value.toInt();
    }
    std::int64_t count = 0;
  } optimizer({torch::zeros({1})}, 0.1);
  optimizer.count = get_rank() + 1;
  idist::Checkpoint checkpoint({.directory = "custom"});
  checkpoint.track("optimizer", optimizer).save(1);
  optimizer.count = 0;
  checkpoint.resume();
  CHECK(optimizer.count == get_rank() + 1);
}

TEST_CASE("vectors of tensors, generators and the plateau scheduler go on where they were", "[state]") {
  struct Assorted {
    Assorted() {
      checkpoint.track("history", history)
          .track("generator", generator)
          .track("plateau", plateau)
          .track("optimizer", optimizer);
    }
    void step() {
      history.push_back(torch::rand({std::ssize(history)}, generator));
      plateau.step(1);
    }
    std::vector<Tensor> history{Tensor()};
    at::Generator generator = at::detail::createCPUGenerator(get_rank());
    optim::SGD optimizer{{torch::zeros({1})}, 1};
    optim::ReduceLROnPlateauScheduler plateau{optimizer, optim::ReduceLROnPlateauScheduler::min, 0.5, 2};
    idist::Checkpoint checkpoint{{.directory = "assorted"}};
  } unbroken, resumed;
  for (int step = 0; step < 5; ++step) {
    if (step == 3) unbroken.checkpoint.save(step);
    unbroken.step();
  }
  int added = 5;
  CHECK_THROWS_WITH(Assorted().checkpoint.track("added", added).resume(), ContainsSubstring("{.optional = true}"));
  CHECK(resumed.checkpoint.track("added", added, {.optional = true}).resume() == 3);
  for (int step = 3; step < 5; ++step) resumed.step();
  CHECK(added == 5);
  CHECK_FALSE(resumed.history[0].defined());
  CHECK(distance(std::vector(resumed.history.begin() + 1, resumed.history.end()),
                 std::vector(unbroken.history.begin() + 1, unbroken.history.end())) == 0);
  CHECK(resumed.optimizer.param_groups()[0].options().get_lr() == 0.5);
}

TEST_CASE("a save in the background has the state of its call, and reports its failure", "[state]") {
  Tensor common = torch::zeros({1 << 18}), tied = common, own = torch::full({3}, get_rank());
  idist::Checkpoint checkpoint({.directory = "background"});
  checkpoint.track("common", common).track("tied", tied).track("own", own, {.per_rank = true});
  for (int step = 1; step <= 3; ++step) {
    checkpoint.save_async(step);
    common += 1;
    own += 1;
  }
  CHECK(checkpoint.resume() == 3);
  CHECK(common.eq(2).all().item<bool>());
  CHECK(own.eq(get_rank() + 2).all().item<bool>());

  idist::one_rank_only([] { std::filesystem::create_directories("background/checkpoint_4.pt/in_the_way"); });
  checkpoint.save_async(4);
  CHECK_THROWS_WITH(checkpoint.wait(), ContainsSubstring("cannot write background/checkpoint_4.pt"));
  checkpoint.save_async(4);
  CHECK_THROWS_AS(checkpoint.save(5), idist::CheckpointError);
}

// tests/training/write_weights.py makes the file.
TEST_CASE("a TorchScript module trains, and is tracked, as any other", "[weights]") {
  torch::jit::Module alone = torch::jit::load("scripted.pt"), script = torch::jit::load("scripted.pt");
  std::vector<Tensor> own;
  for (const Tensor& parameter : alone.parameters()) own.push_back(parameter);
  optim::SGD reference(own, optim::SGDOptions(0.1).momentum(0.9));
  take_steps(reference, 3, [&](int step) { return loss_of(alone.forward({batch(step).cpu()}).toTensor()); });

  auto model = idist::auto_model(script);
  auto optimizer = idist::auto_optim(sgd(*model), {.shard = true});
  take_steps(optimizer, 3, [&](int step) {
    return loss_of((step == 1 ? model->forward({share(step)}) : model(share(step))).toTensor());
  });
  CHECK(distance(model->parameters(), own) < rounding);
  CHECK(model->named_buffers()["calls"].item<int>() == 3);
  model->eval();
  CHECK_FALSE(script.is_training());

  torch::jit::Module loaded = torch::jit::load("scripted.pt");
  idist::Checkpoint({.directory = "script"}).track("model", model).save(1);
  idist::Checkpoint({.directory = "script"}).track("model", loaded).resume();
  CHECK(loaded.attr("calls").toTensor().item<int>() == 3);
  CHECK(distance(loaded.forward({batch(0).cpu()}).toTensor(), model(batch(0)).toTensor()) < rounding);
}

}  // namespace
