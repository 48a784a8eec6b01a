// What only the XLA device needs: parameters that stand for its tensors, and marks.
#include "tests/training/net.hpp"

namespace {

using namespace net;

TEST_CASE("a module moves to the device and back, with the members and the optimizer that refer to it", "[xla]") {
  struct Recurrent : nn::Module {
    Recurrent() {
      torch::manual_seed(0);
      cell = register_module("cell", nn::GRU(5, 3));
      scale = register_parameter("scale", torch::rand({3}));
    }
    // to() returns its argument here.
    Tensor forward(const Tensor& input) { return std::get<0>(cell(input.unsqueeze(1))) * scale.to(torch::kFloat); }
    nn::GRU cell = nullptr;
    Tensor scale;
  };
  Recurrent moved, stays;
  auto optimizer = sgd(moved, 0), reference = sgd(stays, 0);
  for (const c10::Device place : {device(), device(), c10::Device(c10::kCPU), device()}) {
    moved.to(place);
    CHECK(moved.scale.device() == place);
    take_steps(optimizer, 1, [&](int step) { return loss_of(moved.forward(batch(step).slice(0, 0, 2).to(place))); });
    take_steps(reference, 1, [&](int step) { return loss_of(stays.forward(batch(step).slice(0, 0, 2).cpu())); });
    CHECK(moved.scale.grad().device() == place);
    CHECK(distance(moved.parameters(), stays.parameters()) < rounding);
    idist::mark_step();
  }
}

TEST_CASE("autograd treats a moved parameter as any other", "[xla]") {
  nn::Linear layer = on_device(nn::Linear(2, 2));
  const Tensor& bias = layer->bias;
  const Tensor first = torch::autograd::grad({bias.pow(3).sum()}, {bias}, {}, {}, /*create_graph=*/true).front();
  CHECK_FALSE(bias.grad().defined());
  first.sum().backward();
  CHECK(distance(bias.grad(), bias * 6) < rounding);

  CHECK_THROWS_WITH(bias.add_(1), ContainsSubstring("leaf Variable"));
  const Tensor saved = bias.square().sum();
  bias.detach().add_(1);
  CHECK_THROWS_WITH(saved.backward(), ContainsSubstring("modified by an inplace operation"));

  bias.set_requires_grad(false);
  CHECK_FALSE(torch::cat({bias, bias}).requires_grad());
  bias.unsqueeze_(0);
  CHECK(bias.dim() == 2);
  layer->to(torch::kDouble);
  layer->weight.sum().backward();
  CHECK(layer->weight.grad().scalar_type() == torch::kDouble);
}

TEST_CASE("the gradient of a sum can be added to and scaled", "[xla]") {
  nn::Linear moved = on_device(nn::Linear(2, 8));
  const Tensor made_there = torch::ones({8}, device()).requires_grad_();
  const auto optimizer = idist::auto_optim(torch::optim::SGD({made_there}, 1));
  for (const Tensor& parameter : {moved->bias, made_there}) {
    parameter.register_hook([](const Tensor& /*gradient*/) {});
    for (const int factor : {2, 3}) (parameter.sum() * factor).backward();
    CHECK(distance(parameter.grad().mul_(0.5), torch::full({8}, 2.5)) == 0);
  }
}

TEST_CASE("the device's random numbers follow the seed, wherever the marks are", "[xla]") {
  const auto second_draw = [](std::uint64_t seed, bool marks) {
    idist::manual_seed(seed);
    torch::rand({5}, device());
    if (marks) idist::mark_step();
    return torch::rand({5}, device()).cpu();
  };
  CHECK(second_draw(1, true).equal(second_draw(1, false)));
  CHECK_FALSE(second_draw(1, true).equal(second_draw(2, true)));
}

TEST_CASE("auto_optim averages the gradients of a model that was only moved", "[xla]") {
  Net alone(0), model(0);
  auto reference = sgd(alone);
  take_steps(reference, 2, [&](int step) { return loss_of(alone.forward(batch(step))); });
  auto optimizer = idist::auto_optim(sgd(model));
  take_steps(optimizer, 2, [&](int step) { return loss_of(model.forward(share(step))); });
  CHECK(distance(model.parameters(), alone.parameters()) < rounding);
}

// tests/e2e/library/test_xla_backend.py counts the marks of these two.
TEST_CASE("three steps of an optimizer", "[xla-marks]") {
  CHECK(idist::has_xla_support());
  Net model(0);
  auto optimizer = idist::auto_optim(sgd(model));
  // take_steps() would add marks of its own.
  for (int step = 0; step < 3; ++step) {
    loss_of(model.forward(batch(step))).backward();
    optimizer.step();
  }
}

TEST_CASE("four batches of a loader", "[xla-marks]") {
  for (auto& rows : idist::auto_dataloader(torch::data::datasets::TensorDataset(torch::ones({4, 2})))) {
    CHECK(rows.data.is_xla());
  }
}

}  // namespace
