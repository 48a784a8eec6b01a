// What LibTorch programs ordinarily do. Each gives the result of one process, or an error that says what to change.
#include <catch2/generators/catch_generators.hpp>

#include "tests/training/net.hpp"

namespace {

using namespace net;

Tensor plain_loss(Net& model, int step, int rank) {
  return loss_of(model.forward(share(step, rank).to(model.body->weight.dtype())));
}

TEST_CASE("the module's own forward is averaged too, except under no_sync", "[ddp]") {
  Net alone(0);
  auto model = idist::auto_model(Net(get_rank()));
  check_gradients(model, alone, 3, plain_loss);
  const auto local = model.no_sync();
  loss_of(model->forward(share(0))).backward();
  CHECK(same_on_all_ranks(gradients(*model)) == (get_rank() == 0));
}

TEST_CASE("a model may change its dtype, and freeze or thaw layers, after it is wrapped", "[ddp]") {
  Net alone(0);
  const auto net = std::make_shared<Net>(0);
  const auto for_both = [&](const auto& change) { change(alone), change(*net); };
  for_both([](Net& each) { each.body->weight.set_requires_grad(false); });
  auto model = idist::auto_model(net, {.ddp = {.gradient_as_bucket_view = GENERATE(false, true), .bucket_bytes = 64}});
  check_gradients(model, alone, 2, plain_loss);
  for_both([](Net& each) { each.to(torch::kDouble); });
  check_gradients(model, alone, 2, plain_loss);
  for_both([](Net& each) { each.body->weight.set_requires_grad(true); });
  check_gradients(model, alone, 2, plain_loss);
  for_both([](Net& each) { each.head->weight.set_requires_grad(false); });
  check_gradients(model, alone, 2, plain_loss);
}

TEST_CASE("a layer that is put in after wrapping is named", "[ddp]") {
  auto model = idist::auto_model(Net(0));
  model->head = model->replace_module("head", on_device(nn::Linear(8, 2)));
  CHECK_THROWS_WITH(loss_of(model(share(0))).backward(), ContainsSubstring("got the parameter 'head.weight' after"));
}

TEST_CASE("a parameter may be unused on some steps and ranks, or be used by the loss alone", "[ddp]") {
  const int first_step = GENERATE(0, 1);
  Net alone(0);
  auto model =
      idist::auto_model(Net(0), {.ddp = {.gradient_as_bucket_view = GENERATE(false, true), .bucket_bytes = 64}});
  check_gradients(model, alone, 5, [&](Net& each, int step, int rank) {
    const int phase = (step + first_step) % 4;
    const Tensor loss = loss_of(each.forward(share(step, rank), phase == 0 || (phase == 2 && rank == 1)));
    return phase == 3 ? loss + each.branch->bias.sum() * rank : loss;
  });
}

// Activation checkpointing, which LibTorch leaves to the program.
struct Recompute : torch::autograd::Function<Recompute> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& input, nn::Linear* used) {
    context->save_for_backward({input});
    context->saved_data["layer"] = reinterpret_cast<std::int64_t>(used);
    return (*used)(input).tanh();
  }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::AutoGradMode with_gradients(true);
    const Tensor input = context->get_saved_variables()[0].detach().requires_grad_();
    (*std::bit_cast<nn::Linear*>(context->saved_data["layer"].toInt()))(input).tanh().backward(gradients[0]);
    return {input.grad(), {}};
  }
};

TEST_CASE("a shared layer may be recomputed, from the first step or from a later one", "[ddp]") {
  const int first_step = GENERATE(0, 2);
  Net alone(0);
  auto model = idist::auto_model(Net(0), {.ddp = {.find_unused_parameters = !device().is_cpu(),
                                                  .gradient_as_bucket_view = GENERATE(false, true),
                                                  .bucket_bytes = 64}});
  check_gradients(model, alone, 5, [&](Net& each, int step, int rank) {
    Tensor hidden = each.body(share(step, rank));
    const int depth = step == 2 || step == 4 ? rank : 3;
    for (int layer = 0; layer < depth; ++layer) {
      hidden = step >= first_step ? Recompute::apply(hidden, &each.branch) : each.branch(hidden).tanh();
    }
    // No parameter comes after it, so the pass first reaches the model within an inner one.
    return loss_of(hidden);
  });
}

TEST_CASE("sparse gradients may be tied to dense ones, unused, or come from a function", "[ddp][eager]") {
  struct Tables : nn::Module {
    Tables() {
      torch::manual_seed(0);
      for (Tensor* table : {&tied, &rare, &plain}) {
        *table = register_parameter(std::to_string(parameters().size()), torch::randn({40, 3}).to(device()));
      }
    }
    Tensor tied, rare, plain;
  } alone;
  idist::DistributedDataParallel model(std::make_shared<Tables>());
  check_gradients(model, alone, 4, [](Tables& each, int step, int rank) {
    const auto look_up = [&](const Tensor& table) {
      return nn::functional::embedding((share(step, rank).abs() * 5).to(torch::kLong), table,
                                       nn::functional::EmbeddingFuncOptions().sparse(true));
    };
    Tensor hidden = look_up(each.tied) + look_up(each.plain);
    if (step == 2 && rank == 3) hidden = hidden + look_up(each.rare);
    return loss_of(step == 1 && rank < 2 ? hidden : hidden.matmul(each.tied.t())) / 10;
  });
  CHECK(model->plain.grad().is_sparse());
}

TEST_CASE("a pass that has thrown leaves nothing behind", "[ddp]") {
  Net alone(0);
  auto model = idist::auto_model(Net(0), {.ddp = {.gradient_as_bucket_view = true, .bucket_bytes = 64}});
  check_gradients(model, alone, 1, plain_loss);
  const Tensor input = share(5).requires_grad_() * 1;
  input.register_hook([](const Tensor&) -> Tensor { throw std::range_error("out of memory"); });
  CHECK_THROWS_AS(loss_of(model(input)).backward(), std::range_error);
  check_gradients(model, alone, 2, plain_loss);
}

TEST_CASE("two models in one graph, as in a GAN, are both averaged", "[ddp]") {
  Net alone(0), critic_alone(1);
  auto model = idist::auto_model(Net(0), {.ddp = {.bucket_bytes = 64}}),
       critic = idist::auto_model(Net(1), {.ddp = {.bucket_bytes = 64}});
  check_gradients(model, alone, 3, [&](Net& each, int step, int rank) {
    const Tensor made = each.forward(share(step, rank)).repeat({1, 2}).narrow(1, 0, 5);
    return loss_of((&each == &alone ? critic_alone : *critic).forward(made, step == 0 || rank > 1));
  });
  CHECK(distance(gradients(*critic), gradients(critic_alone)) < rounding);
}

TEST_CASE("LBFGS with a line search ends as it does alone", "[ddp][horovod][eager]") {
  const auto train = [](Net& model, torch::optim::Optimizer& optimizer, const Tensor& input) {
    for (int step = 0; step < 3; ++step) {
      optimizer.step([&] {
        optimizer.zero_grad();
        const Tensor loss = (model.forward(input) - input.narrow(1, 0, 3).sin()).square().mean();
        loss.backward();
        return loss;
      });
    }
  };
  const auto options = torch::optim::LBFGSOptions(1).max_iter(4).line_search_fn("strong_wolfe");
  Net alone(0);
  alone.to(torch::kDouble);
  auto model = idist::auto_model(Net(0));
  model->to(torch::kDouble);
  torch::optim::LBFGS reference(alone.parameters(), options);
  auto optimizer = idist::auto_optim(torch::optim::LBFGS(model->parameters(), options));
  train(alone, reference, batch(0).to(torch::kDouble));
  train(*model, optimizer, share(0).to(torch::kDouble));
  CHECK(distance(model->parameters(), alone.parameters()) < 1e-9);
}

TEST_CASE("a batch that the ranks cannot share evenly gives the gradient of one process", "[ddp][horovod]") {
  const auto make = [] {
    torch::manual_seed(1);
    return on_device(nn::Sequential(nn::Linear(5, 4), nn::BatchNorm1d(4), nn::Tanh(), nn::Linear(4, 3)));
  };
  nn::Sequential alone = make();
  auto model = idist::auto_model(make(), {.sync_bn = true});
  auto reference = sgd(*alone);
  auto optimizer = idist::auto_optim(sgd(*model));
  take_steps(reference, 3,
             [&](int step) { return loss_of(alone->forward(batch(0).slice(0, 11L * step, 11L * step + 11))); });
  for (auto& rows : idist::auto_dataloader(Rows(32), {.batch_size = 11})) {
    take_steps(optimizer, 1, [&](int /*step*/) { return loss_of(model(rows.data)); });
  }
  CHECK(distance(model->parameters(), alone->parameters()) < rounding);
}

TEST_CASE("each of the batches whose gradients add up has its own weight", "[ddp][horovod]") {
  Net alone(0);
  auto reference = sgd(alone);
  take_steps(reference, 1, [&](int /*step*/) {
    return loss_of(alone.forward(batch(0).slice(0, 0, 11))) + loss_of(alone.forward(batch(0).slice(0, 11, 16)));
  });
  auto model = idist::auto_model(Net(0));
  auto optimizer = idist::auto_optim(sgd(*model));
  auto loader = idist::auto_dataloader(Rows(16), {.batch_size = 11});
  int passes = 0;
  for (auto next = loader.begin(); next != loader.end();) {
    const Tensor rows = next->data;
    ++next;
    const auto local = ++passes == 1 ? std::optional(model.no_sync()) : std::nullopt;
    loss_of(model(rows)).backward();
  }
  optimizer.step();
  CHECK(distance(model->parameters(), alone.parameters()) < rounding);
}

TEST_CASE("what one rank does by itself leaves the others in step", "[ddp]") {
  Net alone(0);
  auto model = idist::auto_model(Net(0));
  auto peeked = idist::auto_dataloader(Rows(8), {.batch_size = 8, .shuffle = true, .seed = 1});
  if (get_rank() == 0) {
    const Tensor loss = loss_of(model(peeked.begin()->data));
    const auto local = model.no_sync();
    loss.backward();
  }
  for ([[maybe_unused]] auto& rows : idist::auto_dataloader(Rows(8), {.batch_size = 8, .shuffle = true}))
    check_gradients(model, alone, 2, plain_loss);
}

TEST_CASE("a parameter that is each rank's own is neither broadcast nor averaged", "[ddp][horovod]") {
  const auto net = std::make_shared<Net>(get_rank());
  const Tensor own = net->head->bias.detach().clone();
  idist::allow_to_differ({net->head->bias});
  auto model = idist::auto_model(net);
  CHECK(model->head->bias.equal(own));
  auto optimizer = idist::auto_optim(sgd(*model));
  take_steps(optimizer, 3, [&](int step) { return loss_of(model(share(step))); });
  CHECK(same_on_all_ranks({model->head->bias.grad()}) == (get_rank() == 0));
  CHECK(same_on_all_ranks({model->head->weight}));
}

TEST_CASE("a parameter may be unused on some ranks in a pass with collectives of its own", "[ddp]") {
  auto model = idist::auto_model(Net(0), {.ddp = {.find_unused_parameters = true, .bucket_bytes = 1}});
  for (int step = 0; step < 3; ++step) {
    const Tensor all = idist::differentiable::all_gather(model->body(share(step)));
    loss_of(step == 0 || get_rank() == 1 ? model->head(all) : all).backward();
    CHECK(same_on_all_ranks(gradients(*model)));
  }
}

TEST_CASE("an optimizer's parameter with a backward pass of its own is named", "[ddp]") {
  auto model = idist::auto_model(Net(0));
  const Tensor temperature = torch::ones({2}, device()).requires_grad_();
  auto optimizer = idist::auto_optim(torch::optim::SGD({temperature}, 0.1));
  const auto loss = [&](int step) {
    (temperature * get_rank()).sum().backward();
    return loss_of(model(share(step)));
  };
  // There auto_optim averages it.
  if (device().is_xla()) {
    take_steps(optimizer, 2, loss);
    CHECK(distance(temperature, torch::full({2}, 0.7)) < rounding);
    return;
  }
  CHECK_THROWS_WITH(take_steps(optimizer, 2, loss), ContainsSubstring("outside the wrapped model, of shape Float[2]"));
}

TEST_CASE("a trained tensor outside the model is named, unless it is meant to differ", "[ddp]") {
  const auto train = [](bool is_allowed, bool is_averaged_by_hand) {
    auto model = idist::auto_model(Net(0));
    const Tensor temperature = torch::ones({1}, device()).requires_grad_();
    if (is_allowed) idist::allow_to_differ({temperature});
    auto optimizer = sgd(*model);
    optimizer.add_param_group({{temperature}});
    for (int step = 0; step < 4; ++step) {
      optimizer.zero_grad();
      loss_of(model(share(step).requires_grad_()) * temperature).backward();
      if (is_averaged_by_hand) idist::all_reduce(temperature.grad(), idist::Op::Average);
      optimizer.step();
    }
    return same_on_all_ranks({temperature});
  };
  CHECK_THROWS_WITH(train(false, false), ContainsSubstring("outside the wrapped model, of shape Float[1]"));
  CHECK(train(false, true));
  CHECK(train(true, false) == (get_rank() == 0));
}

TEST_CASE("a loader's seed and a rate that differ between ranks are named in the first steps", "[ddp][horovod]") {
  const auto train = [](std::uint64_t seed, double rate) {
    auto model = idist::auto_model(Net(0));
    auto optimizer = idist::auto_optim(sgd(*model));
    optimizer.param_groups()[0].options().set_lr(rate);
    for (auto& rows : idist::auto_dataloader(Rows(16), {.batch_size = 8, .shuffle = true, .seed = seed})) {
      take_steps(optimizer, 1, [&](int /*step*/) { return loss_of(model(rows.data)); });
    }
  };
  CHECK_THROWS_WITH(train(get_rank(), 0.1), ContainsSubstring("give it the same seed"));
  CHECK_THROWS_WITH(train(0, get_rank() == 2 ? 0.2 : 0.1),
                    ContainsSubstring("rank 0 and rank 2 differ in 'body.bias'"));
}

TEST_CASE("a collective that overwrites a tensor which autograd has saved is an error", "[ddp]") {
  const auto check = [](const std::function<void(const Tensor&)>& overwrite, bool is_written) {
    const Tensor saved = torch::ones({4}, device()).requires_grad_().exp();
    overwrite(saved);
    if (is_written) CHECK_THROWS_WITH(saved.sum().backward(), ContainsSubstring("modified by an inplace operation"));
    if (!is_written) CHECK_NOTHROW(saved.sum().backward());
  };
  const Tensor one = torch::ones({1}, device());
  check([](const Tensor& saved) { idist::all_reduce(saved); }, true);
  check([](const Tensor& saved) { idist::all_reduce_async(saved.detach()).wait(); }, true);
  check([](const Tensor& saved) { idist::reduce(saved, 1); }, get_rank() == 1);
  check([](const Tensor& saved) { idist::broadcast(saved); }, get_rank() != 0);
  check([](const Tensor& saved) { idist::broadcast_async(saved).wait(); }, get_rank() != 0);
  check([&](const Tensor& saved) { idist::all_gather_into(saved, one); }, true);
  check([&](const Tensor& saved) { idist::reduce_scatter_into(saved, one.repeat({16})); }, true);
  check([](const Tensor& saved) { idist::all_gather(saved); }, false);
  check(
      [](const Tensor& saved) {
        get_rank() % 2 == 0 ? idist::send(saved, get_rank() + 1) : void(idist::recv(saved, get_rank() - 1));
      },
      get_rank() % 2 == 1);
}

}  // namespace
