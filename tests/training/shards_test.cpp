// Optimizers whose state is sharded over the ranks.
#include "tests/training/net.hpp"

namespace {

using namespace net;
namespace optim = torch::optim;

// Has a tensor that is cut in the middle, one in another memory format, a scalar and one that is frozen.
struct Varied : nn::Module {
  Varied() {
    torch::manual_seed(0);
    wide = register_parameter("wide", torch::randn({300, 5}).to(device()));
    kernel = register_parameter("kernel",
                                torch::randn({64, 2, 2, 3}).to(device()).contiguous(at::MemoryFormat::ChannelsLast));
    scale = register_parameter("scale", torch::ones({}, device()));
    shift = register_parameter("shift", torch::randn({300}).to(device()), false);
  }
  Tensor forward(const Tensor& input) {
    return ((input.matmul(wide.t()) + shift).tanh() * scale) + (kernel * input[0][0]).sin().mean();
  }
  Tensor wide, kernel, scale, shift;
};

template <class Optimizer>
struct Trained {
  template <class Options>
  Trained(const Options& options, bool shard, const std::string& directory, const idist::Group& group = {})
      : model(idist::auto_model(Varied(), {.ddp = {.group = group}})),
        optimizer(idist::auto_optim(Optimizer(model->parameters(), options), {.group = group, .shard = shard})),
        checkpoint({.directory = directory, .group = group}) {
    checkpoint.track("model", model).track("optimizer", optimizer);
  }
  // With the same batch on all ranks, their number changes only the rounding.
  void train(int first, int end) {
    for (int step = first; step < end; ++step) {
      model->shift.set_requires_grad(step >= 2);
      take_steps(optimizer, 1, [&](int /*step*/) { return loss_of(model(batch(step))); });
    }
  }
  idist::AutoModel<Varied> model;
  idist::AutoOptimizer<Optimizer> optimizer;
  idist::Checkpoint checkpoint;
};

template <class Optimizer, class Options>
void check_as_unsharded(const Options& options) {
  Trained<Optimizer> whole(options, false, ""), sharded(options, true, "");
  whole.train(0, 4);
  sharded.train(0, 4);
  CHECK(distance(sharded.model->parameters(), whole.model->parameters()) < (device().is_cpu() ? 1e-12 : rounding));
  CHECK(distance(gradients(*sharded.model), gradients(*whole.model)) < rounding);
}

TEST_CASE("each sharded optimizer ends exactly as a whole one does", "[ddp][horovod]") {
  check_as_unsharded<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).nesterov(true).weight_decay(0.1));
  check_as_unsharded<optim::Adam>(optim::AdamOptions(0.1).amsgrad(true));
  check_as_unsharded<optim::AdamW>(optim::AdamWOptions(0.1));
  check_as_unsharded<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1).initial_accumulator_value(0.5));
  check_as_unsharded<optim::RMSprop>(optim::RMSpropOptions(0.01).centered(true).momentum(0.5));
}

TEST_CASE("each rank holds about a quarter of the state", "[ddp]") {
  Trained<optim::AdamW> sharded(optim::AdamWOptions(0.1), true, "");
  sharded.train(0, 1);
  std::int64_t elements = 0;
  for (const auto& [_, state] : sharded.optimizer.state())
    elements += static_cast<optim::AdamWParamState&>(*state).exp_avg().numel();
  CHECK(idist::all_reduce(elements) == 1500 + 768 + 4);
  CHECK(elements < 900);
}

TEST_CASE("a sharded state resumes on any number of ranks, sharded or not", "[commit]") {
  const optim::AdamWOptions options(0.01);
  Trained<optim::AdamW> unbroken(options, true, "sharded");
  unbroken.train(0, 3);
  unbroken.checkpoint.save_async(3);
  unbroken.train(3, 4);
  unbroken.checkpoint.commit(4);
  unbroken.train(4, 6);
  unbroken.checkpoint.wait();
  for (const int ranks : {1, 3, 4}) {
    const idist::Group group = first_ranks(ranks);
    for (const bool shard : {false, true}) {
      if (!group.is_member()) continue;
      Trained<optim::AdamW> resumed(options, shard, "sharded", group);
      const std::int64_t step = resumed.checkpoint.resume().value();
      CHECK(step == (ranks == 4 ? 4 : 3));
      resumed.train(static_cast<int>(step), 6);
      // XLA compiles a whole step otherwise than a shard's.
      const bool is_exact = ranks == 4 && (shard || !device().is_xla());
      CHECK(distance(resumed.model->parameters(), unbroken.model->parameters()) <= (is_exact ? 0 : 1e-4));
    }
  }
}

TEST_CASE("what cannot be sharded is an error that says so", "[ddp]") {
  auto model = idist::auto_model(Net(0));
  CHECK_THROWS_WITH(idist::auto_optim(optim::LBFGS(model->parameters(), 1), {.shard = true}),
                    ContainsSubstring("not torch::optim::LBFGS"));
  auto optimizer = idist::auto_optim(sgd(*model), {.shard = true});
  CHECK_THROWS_WITH(torch::save(optimizer, "optimizer.pt"), ContainsSubstring("idist::Checkpoint"));
  const auto local = model.no_sync();
  CHECK_THROWS_WITH(take_steps(optimizer, 1, [&](int step) { return loss_of(model(share(step))); }),
                    ContainsSubstring("no_sync"));
  const Net unwrapped(0);
  CHECK_THROWS_WITH(idist::auto_optim(sgd(unwrapped), {.shard = true}).step(), ContainsSubstring("wrap the model"));
}

}  // namespace
