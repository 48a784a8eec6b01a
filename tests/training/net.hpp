// A small model, with its data and its training loop.
#pragma once

#include <idist/training.hpp>

#include "tests/training/checks.hpp"

namespace net {

namespace nn = torch::nn;
using idist::device;
using idist::get_rank;
using torch::Tensor;

constexpr double rounding = 1e-5;

// Its head is registered first and used last. `branch` runs only when asked for.
struct Net : nn::Cloneable<Net> {
  explicit Net(std::uint64_t seed) {
    torch::manual_seed(seed);
    Net::reset();
    Net::to(device());
  }
  void reset() override {
    head = register_module("head", nn::Linear(8, 3));
    body = register_module("body", nn::Linear(5, 8));
    branch = register_module("branch", nn::Linear(8, 8));
  }
  Tensor forward(const Tensor& input, bool with_branch = true) {
    const Tensor hidden = body(input).tanh();
    return head(with_branch ? branch(hidden) : hidden);
  }
  nn::Linear head = nullptr, body = nullptr, branch = nullptr;
};

// Four ranks' shares of 8 rows, the same on every rank.
inline Tensor batch(int step) { return torch::randn({32, 5}, at::detail::createCPUGenerator(step)).to(device()); }
inline Tensor share(int step, int rank = get_rank()) { return batch(step).chunk(4)[rank]; }
inline Tensor loss_of(const Tensor& output) { return (output - 1).square().mean(); }

inline torch::optim::SGD sgd(const nn::Module& module, double momentum = 0.9) {
  return torch::optim::SGD(module.parameters(), torch::optim::SGDOptions(0.1).momentum(momentum));
}

template <class Loss>
void take_steps(torch::optim::Optimizer& optimizer, int steps, const Loss& loss) {
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    loss(step).backward();
    optimizer.step();
    idist::mark_step();
  }
}

inline std::vector<Tensor> gradients(const nn::Module& module) {
  std::vector<Tensor> all;
  for (const Tensor& parameter : module.parameters())
    all.push_back(parameter.grad().defined() ? parameter.grad() : torch::zeros_like(parameter));
  return all;
}

// Row i of the steps' batches, with the target i.
struct Rows : torch::data::datasets::Dataset<Rows> {
  explicit Rows(std::size_t size) : count(size) {}
  torch::data::Example<> get(std::size_t index) override {
    const auto row = static_cast<std::int64_t>(index);
    return {batch(static_cast<int>(row / 32)).cpu()[row % 32], torch::tensor(row)};
  }
  std::optional<std::size_t> size() const override { return count; }
  std::size_t count;
};

// Whether a model on the four ranks has the gradients that one process gets from the mean of their losses.
template <class Model, class Loss>
void check_gradients(Model& model, nn::Module& alone, int steps, const Loss& loss) {
  for (int step = 0; step < steps; ++step) {
    CAPTURE(step);
    model->zero_grad();
    alone.zero_grad();
    using Module = std::remove_reference_t<decltype(*model)>;
    for (int rank = 0; rank < 4; ++rank) (loss(dynamic_cast<Module&>(alone), step, rank) / 4).backward();
    loss(*model, step, get_rank()).backward();
    CHECK(distance(gradients(*model), gradients(alone)) < rounding);
    for (const auto& each : alone.named_parameters()) {
      CHECK(model->named_parameters()[each.key()].grad().defined() == each->grad().defined());
    }
  }
}

}  // namespace net
