#include <idist/training.hpp>
#include <iostream>

#include "problem.hpp"

int main() {
  idist::Parallel().run([](int /*local_rank*/) {
    idist::manual_seed(1 + idist::get_rank());
    auto train = idist::auto_dataloader(Points(4096, 1), {.batch_size = 64, .shuffle = true});
    auto test = idist::auto_dataloader(Points(1001, 2), {.batch_size = 64, .exact = true});
    auto model = idist::auto_model(Net());
    auto optimizer = idist::auto_optim(torch::optim::SGD(model->parameters(), 0.5));

    idist::Checkpoint checkpoint({.directory = "checkpoints"});
    checkpoint.track("model", model).track("optimizer", optimizer).track("loader", train);
    checkpoint.resume();

    while (train.epoch() < 5) {
      for (auto& batch : train) {
        optimizer.zero_grad();
        torch::nn::functional::cross_entropy(model(batch.data), batch.target).backward();
        optimizer.step();
      }
      checkpoint.save(train.epoch());
    }

    const torch::NoGradGuard no_grad;
    idist::Accuracy accuracy;
    for (auto& batch : test) accuracy.update(model(batch.data), batch.target);
    const double result = accuracy.compute();
    if (idist::get_rank() == 0) std::cout << "accuracy " << result << '\n';
  });
}
