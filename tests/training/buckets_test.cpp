// Where DDP keeps the gradients, and that no program can tell.
#include <catch2/generators/catch_generators.hpp>
#include <set>
#include <thread>

#include "tests/training/net.hpp"

namespace {

using namespace net;

// Whether the gradients of two parameters lie side by side, each from the start of a cache line.
bool are_in_one_bucket(const Net& model) {
  const auto address = [](const Tensor& parameter) {
    return reinterpret_cast<std::intptr_t>(parameter.grad().data_ptr());
  };
  return address(model.head->weight) - address(model.head->bias) == (device().is_cpu() ? 64 : 512);
}

std::vector<Tensor> average_at(int step) {
  Net alone(0);
  loss_of(alone.forward(batch(step))).backward();
  return gradients(alone);
}

TEST_CASE("the first bucket is averaged while the backward pass still runs", "[ddp][eager]") {
  idist::DistributedDataParallel model(Net(0), {.gradient_as_bucket_view = true, .bucket_bytes = 1});
  Net alone(0);
  loss_of(alone.forward(batch(0))).backward();

  // The first pass shows the order of the gradients.
  loss_of(model(share(1))).backward();
  const Tensor in_bucket = model->head->weight.grad();
  model->zero_grad();

  // Holds the pass before its last gradient, until the head's average has arrived in its bucket.
  bool arrived = false;
  model->body->weight.register_hook([&](const Tensor&) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
    while (!arrived && std::chrono::steady_clock::now() < deadline) {
      arrived = distance(in_bucket, alone.head->weight.grad()) < rounding;
      std::this_thread::yield();
    }
  });
  loss_of(model(share(0))).backward();
  CHECK(arrived);
  CHECK(idist::is_in_shared_memory(model->head->weight.grad()) == (idist::backend() == "shm"));
}

TEST_CASE("gradients stay in their buckets by default", "[ddp][eager]") {
  idist::DistributedDataParallel model(Net(0));
  std::set<const void*> addresses;
  for (int step = 0; step < 3; ++step) {
    model->zero_grad();
    loss_of(model(share(step))).backward();
    CHECK(are_in_one_bucket(*model));
    CHECK(distance(gradients(*model), average_at(step)) < rounding);
    // So that saving it saves no more.
    CHECK(model->head->bias.grad().storage().nbytes() == model->head->bias.nbytes());
    addresses.insert(model->head->bias.grad().data_ptr());
  }
  CHECK(addresses.size() == 1);
}

TEST_CASE("a gradient that the program keeps, or a view of one, outlasts later steps and the wrapper", "[ddp]") {
  std::vector<Tensor> kept;
  {
    idist::DistributedDataParallel model(Net(0));
    for (int step = 0; step < 4; ++step) {
      model->zero_grad();
      loss_of(model(share(step))).backward();
      if (step > 0) kept.push_back(model->head->weight.grad().detach()[1]);
    }
  }
  for (int step = 1; step < 4; ++step) CHECK(distance(kept[step - 1], average_at(step).front()[1]) < rounding);
}

TEST_CASE("a gradient that is zeroed and added to keeps its address, and is this rank's until the pass ends", "[ddp]") {
  const bool is_made_by_hand = GENERATE(false, true);
  idist::DistributedDataParallel model(Net(0), {.bucket_bytes = 1});
  const Tensor& weight = model->head->weight;
  if (is_made_by_hand) weight.mutable_grad() = torch::zeros_like(weight);
  const void* address = is_made_by_hand ? weight.grad().data_ptr() : nullptr;
  Tensor seen;
  model->body->weight.register_hook([&](const Tensor&) {
    // By then the head's bucket has been averaged.
    idist::barrier();
    seen = weight.grad().clone();
  });
  for (int step = 0; step < 3; ++step) {
    model->zero_grad(/*set_to_none=*/false);
    loss_of(model(share(step))).backward();
    Net own(0);
    loss_of(own.forward(share(step))).backward();
    CHECK(distance(seen, own.head->weight.grad()) < rounding);
    CHECK(distance(gradients(*model), average_at(step)) < rounding);
    if (!address) address = weight.grad().data_ptr();
    CHECK(weight.grad().data_ptr() == address);
  }
}

}  // namespace
