#include <iostream>

#include "problem.hpp"

int main() {
  torch::manual_seed(1);
  const torch::data::transforms::Stack<> stack;
  auto train = torch::data::make_data_loader(Points(4096, 1).map(stack), 64);
  auto test = torch::data::make_data_loader(Points(1001, 2).map(stack), 64);
  Net model;
  torch::optim::SGD optimizer(model.parameters(), 0.5);

  for (int epoch = 0; epoch < 5; ++epoch) {
    for (auto& batch : *train) {
      optimizer.zero_grad();
      torch::nn::functional::cross_entropy(model.forward(batch.data), batch.target).backward();
      optimizer.step();
    }
  }

  const torch::NoGradGuard no_grad;
  double correct = 0;
  for (auto& batch : *test) correct += model.forward(batch.data).argmax(1).eq(batch.target).sum().item<double>();
  std::cout << "accuracy " << correct / 1001 << '\n';
}
