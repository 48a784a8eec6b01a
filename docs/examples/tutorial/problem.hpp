// The tutorial's model and data: which quadrant does a point lie in? Distributing changes nothing here.
#pragma once

#include <torch/torch.h>

struct Net : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& points) { return output(hidden(points).relu()); }

  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(2, 32));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(32, 4));
};

struct Points : torch::data::datasets::Dataset<Points> {
  Points(std::int64_t count, std::uint64_t seed)
      : points(torch::randn({count, 2}, at::detail::createCPUGenerator(seed))),
        quadrants((points.gt(0) * torch::tensor({1, 2})).sum(1)) {}

  torch::data::Example<> get(std::size_t index) override {
    const auto row = static_cast<std::int64_t>(index);
    return {points[row], quadrants[row]};
  }
  std::optional<std::size_t> size() const override { return points.size(0); }

  torch::Tensor points;
  torch::Tensor quadrants;
};
