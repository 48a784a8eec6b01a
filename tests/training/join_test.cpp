// Loops whose length differs between ranks.
#include <catch2/generators/catch_generators.hpp>

#include "tests/training/net.hpp"

namespace {

using namespace net;

// The ranks have 1, 4, 2 and 4 batches in each epoch.
struct Uneven {
  Uneven(const std::string& directory, bool shard)
      : optimizer(idist::auto_optim(torch::optim::AdamW(model->parameters(), 0.01), {.shard = shard})),
        checkpoint({.directory = directory, .keep = 0}) {
    checkpoint.track("model", model)
        .track("optimizer", optimizer)
        .track("decay", decay)
        .track("loader", loader)
        .track("step", step);
  }
  static std::size_t batches_of(int rank) { return std::array<std::size_t, 4>{1, 4, 2, 4}[rank]; }

  void train(const std::function<void()>& after_step) {
    while (loader.epoch() < 3) {
      model.join([&] {
        for (auto& rows : loader) {
          optimizer.zero_grad();
          loss_of(model(rows.data + get_rank())).backward();
          nn::utils::clip_grad_norm_(model->parameters(), 0.5);
          optimizer.step();
          decay.step();
          ++step;
          after_step();
        }
      });
    }
  }

  idist::AutoModel<Net> model = idist::auto_model(Net(0));
  idist::AutoOptimizer<torch::optim::AdamW> optimizer;
  torch::optim::StepLR decay{optimizer, 3, 0.5};
  idist::DataLoader<torch::data::Example<>> loader =
      idist::auto_dataloader(Rows(2 * batches_of(get_rank())), {.batch_size = 8, .presharded = true});
  int step = 0;
  idist::Checkpoint checkpoint;
};

TEST_CASE("epochs under join end as one process does, also when resumed from a save inside one", "[join]") {
  Net alone(0);
  torch::optim::AdamW reference(alone.parameters(), 0.01);
  torch::optim::StepLR decay(reference, 3, 0.5);
  for (std::size_t step = 0; step < 12; ++step) {
    reference.zero_grad();
    for (int rank = 0; rank < 4; ++rank) {
      if (step % 4 < Uneven::batches_of(rank))
        (loss_of(alone.forward(batch(0).chunk(16)[step % 4] + rank)) / 4).backward();
    }
    nn::utils::clip_grad_norm_(alone.parameters(), 0.5);
    reference.step();
    decay.step();
    idist::mark_step();
  }

  const bool shard = GENERATE(false, true);
  const std::string directory = shard ? "join_sharded" : "join";
  Uneven unbroken(directory, shard);
  unbroken.train([&] {
    CHECK_FALSE(idist::stop_requested());
    if (unbroken.step == 5) unbroken.checkpoint.save_async(5);
    if (unbroken.step == 7) unbroken.checkpoint.save(7);
    if (unbroken.step == 8) CHECK(unbroken.checkpoint.save_if_best(8, 0.5) == directory + "/checkpoint_8_score=0.5.pt");
    if (unbroken.step <= 11) unbroken.checkpoint.commit(unbroken.step);
  });
  CHECK(unbroken.step == 12);
  CHECK(distance(unbroken.model->parameters(), alone.parameters()) < 1e-4);

  for (const int step : {5, 7, 11}) {
    Uneven resumed(directory, shard);
    CHECK((step == 11 ? resumed.checkpoint.resume()
                      : resumed.checkpoint.load(c10::str(directory, "/checkpoint_", step, ".pt"))) == step);
    resumed.train([] {});
    CHECK(distance(resumed.model->parameters(), unbroken.model->parameters()) == 0);
  }
}

TEST_CASE("one join covers two models, a line search, a schedule and a scaler, and spares what is a rank's own",
          "[join]") {
  auto model = idist::auto_model(Net(0), {.ddp = {.bucket_bytes = 64}}), critic = idist::auto_model(Net(1));
  auto optimizer = idist::auto_optim(sgd(*model));
  auto searching = idist::auto_optim(torch::optim::LBFGS(
      critic->parameters(), torch::optim::LBFGSOptions(0.1).max_iter(2).line_search_fn("strong_wolfe")));
  idist::WarmupCosine schedule(optimizer, {.warmup_steps = 2, .total_steps = 20});
  idist::GradScaler scaler({.init_scale = 2, .growth_interval = 2});
  int own = get_rank();
  Tensor average;
  idist::Checkpoint checkpoint({});
  checkpoint.track("own", own).track("average", average);
  const auto loop = [&](int steps) {
    for (int step = 0; step < steps; ++step) {
      optimizer.zero_grad();
      scaler.scale(loss_of(critic(model(share(step)).repeat({1, 2}).narrow(1, 0, 5)))).backward();
      scaler.step(optimizer);
      scaler.update();
      schedule.step();
      searching.step([&] {
        searching.zero_grad();
        const Tensor loss = loss_of(critic(share(step)));
        loss.backward();
        return loss;
      });
      average = model->head->bias.detach().clone();
    }
  };
  model.join([&] { loop(get_rank()); });
  CHECK(own == get_rank());
  CHECK(same_on_all_ranks({average.cpu()}));
  CHECK(schedule.state()["step"] == 3);
  CHECK(scaler.get_scale() == 4);
  loop(2);
  CHECK(same_on_all_ranks(model->parameters()));
  CHECK(same_on_all_ranks(critic->parameters()));
}

TEST_CASE("join leaves a rank its own parameters and their state, also after a pass under no_sync", "[join]") {
  const auto net = std::make_shared<Net>(0);
  const Tensor own = net->register_parameter("own", torch::zeros({get_rank() + 1}, device()));
  idist::allow_to_differ({own});
  auto model = idist::auto_model(net);
  auto optimizer = idist::auto_optim(sgd(*model), {.shard = GENERATE(false, true)});
  idist::Checkpoint checkpoint({});
  checkpoint.track("model", model).track("optimizer", optimizer);
  const Tensor expected = own.detach().clone().requires_grad_();
  torch::optim::SGD reference({expected}, torch::optim::SGDOptions(0.1).momentum(0.9));
  for (int epoch = 0; epoch < 2; ++epoch) {
    take_steps(reference, get_rank() + 1, [&](int /*step*/) { return expected.sum() * get_rank(); });
    model.join([&] {
      take_steps(optimizer, get_rank() + 1,
                 [&](int step) { return loss_of(model(share(step))) + (own.sum() * get_rank()); });
      const auto local = model.no_sync();
      loss_of(model(share(0))).backward();
    });
  }
  CHECK(distance(own, expected) == 0);
  CHECK(same_on_all_ranks({model->head->weight}));
}

TEST_CASE("after a join, an optimizer that the library has never seen is found out", "[join]") {
  auto model = idist::auto_model(Net(0));
  auto optimizer = sgd(*model);
  const auto loop = [&](int steps) {
    take_steps(optimizer, steps, [&](int step) { return loss_of(model(share(step))); });
  };
  model.join([&] { loop(get_rank() + 5); });
  CHECK_THROWS_WITH(loop(2), ContainsSubstring("did not go through auto_optim"));
}

}  // namespace
