// Commits, in a job that can restart. A new Checkpoint of the same folder stands for the next generation's.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim.h>

#include <idist/training/auto_model.hpp>
#include <idist/training/checkpoint.hpp>
#include <idist/training/random.hpp>

#include "tests/training/checks.hpp"

namespace {

namespace optim = torch::optim;

template <class Optimizer, class Options>
struct Committed {
  Committed(const std::string& directory, const Options& options, int width = 3)
      : model(idist::auto_model(torch::nn::Sequential(torch::nn::Linear(4, width), torch::nn::BatchNorm1d(width)))),
        optimizer(model->parameters(), options),
        checkpoint({.directory = directory}) {
    checkpoint.track("model", model).track("optimizer", optimizer).track("sparse", sparse).track("rank", rank);
  }

  void step(double drift) {
    const torch::Tensor input = torch::randn({5, 4}, idist::device());
    optimizer.step([&] {
      optimizer.zero_grad();
      const torch::Tensor loss = model(input).sin().sum();
      loss.backward();
      return idist::all_reduce(loss.detach());
    });
    optimizer.param_groups()[0].options().set_lr(optimizer.param_groups()[0].options().get_lr() / 2);
    model->parameters()[0].detach()[1][1].add_(drift * idist::get_rank());
    sparse = sparse.add(input.cpu().to_sparse());
    rank = idist::get_rank();
  }

  idist::AutoModel<torch::nn::SequentialImpl> model;
  Optimizer optimizer;
  torch::Tensor sparse = torch::zeros({5, 4}).to_sparse();
  int rank = -1;
  idist::Checkpoint checkpoint;
};

template <class Optimizer, class Options>
void check_resumes(const std::string& directory, const Options& options, double drift = 0) {
  INFO(directory);
  idist::manual_seed(idist::get_rank());
  Committed<Optimizer, Options> unbroken(directory, options), resumed(directory, options);
  if (drift != 0) idist::allow_to_differ({unbroken.model->parameters()[0], resumed.model->parameters()[0]});
  CHECK_FALSE(unbroken.checkpoint.resume());
  for (int step = 1; step <= 5; ++step) {
    unbroken.step(drift);
    if (step <= 3) unbroken.checkpoint.commit(step);
  }
  CHECK(resumed.checkpoint.resume() == 3);
  CHECK(resumed.checkpoint.resumed_from() == "memory");
  CHECK(resumed.rank == idist::get_rank());
  for (int step = 4; step <= 5; ++step) {
    resumed.step(drift);
    resumed.checkpoint.commit(step);
  }
  CHECK(distance(resumed.model->parameters(), unbroken.model->parameters()) == 0);
  CHECK(distance(resumed.model->buffers(), unbroken.model->buffers()) == 0);
  CHECK(distance(resumed.sparse, unbroken.sparse) == 0);
}

TEST_CASE("each rank goes on from a commit as if nothing had come after it", "[commit]") {
  check_resumes<optim::SGD>("sgd", optim::SGDOptions(0.1).momentum(0.9));
  check_resumes<optim::SGD>("drifting", optim::SGDOptions(0.1), 0.01);
  check_resumes<optim::Adam>("adam", optim::AdamOptions(0.1).amsgrad(true));
  check_resumes<optim::AdamW>("adamw", optim::AdamWOptions(0.1).betas({0.5, 0.6}));
  check_resumes<optim::Adagrad>("adagrad", optim::AdagradOptions(0.1).lr_decay(0.1));
  check_resumes<optim::RMSprop>("rmsprop", optim::RMSpropOptions(0.1).centered(true).momentum(0.5));
  check_resumes<optim::LBFGS>("lbfgs", optim::LBFGSOptions(0.1).max_iter(2));
}

TEST_CASE("a rank keeps its own weights, wherever they differ from the others'", "[commit]") {
  auto model = idist::auto_model(torch::nn::Linear(torch::nn::LinearOptions(13, 7).bias(false)));
  const torch::Tensor weights = model->weight.detach().view(-1), alike = weights.clone();
  for (int place = 0; place < weights.numel(); place += 5) {
    INFO(place);
    weights.copy_(alike)[place].add_(idist::get_rank());
    const torch::Tensor own = weights.clone();
    idist::Checkpoint checkpoint({.directory = "place" + std::to_string(place)});
    checkpoint.track("model", model).commit(1);
    weights.zero_();
    CHECK(checkpoint.resume() == 1);
    CHECK(weights.equal(own));
  }
  weights.copy_(alike);
}

TEST_CASE("resume takes the later of the commit and the file", "[commit]") {
  int value = 1;
  idist::Checkpoint checkpoint({.directory = "later"});
  checkpoint.track("value", value).commit(1);
  value = 2;
  checkpoint.save(2);
  CHECK(checkpoint.resume() == 2);
  CHECK(checkpoint.resumed_from() == "later/checkpoint_2.pt");
  value = 3;
  checkpoint.commit(3);
  value = 4;
  CHECK(checkpoint.resume() == 3);
  CHECK(value == 3);
}

TEST_CASE("a commit of other shapes or of another optimizer is refused", "[commit]") {
  const optim::SGDOptions options(0.1);
  Committed<optim::SGD, optim::SGDOptions> made("refused", options), wider("refused", options, 4);
  made.step(0);
  made.checkpoint.commit(1);
  CHECK_THROWS_WITH(wider.checkpoint.resume(), ContainsSubstring("the commit of step 1: '0.weight' of 'model' is"));
  Committed<optim::Adam, optim::AdamOptions> other("refused", {});
  CHECK_THROWS_WITH(other.checkpoint.resume(), ContainsSubstring("another kind of optimizer"));
  CHECK(other.rank == -1);
}

// In an empty folder, this writes the sample that pins the format.
TEST_CASE("a commit of format 1 opens from --state-dir", "[commit-sample]") {
  Committed<optim::Adam, optim::AdamOptions> stored("sample", {}), expected("expected", {});
  for (auto* each : {&stored, &expected}) {
    idist::manual_seed(0);
    for (const torch::Tensor& parameter : each->model->parameters()) parameter.detach().uniform_();
  }
  idist::manual_seed(idist::get_rank());
  for (int step = 0; step < 2; ++step) expected.step(0);
  idist::manual_seed(idist::get_rank());
  if (!stored.checkpoint.resume()) {
    stored.step(0);
    stored.checkpoint.commit(1);
  }
  CHECK(stored.checkpoint.resumed_from() == "--state-dir");
  stored.step(0);
  // The bias before a batch norm has only rounding errors for a gradient, which Adam makes as large as its rate.
  CHECK(distance(stored.model->parameters()[0], expected.model->parameters()[0]) < 1e-5);
}

}  // namespace
