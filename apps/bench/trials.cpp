#include "apps/bench/trials.hpp"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <idist/idist.hpp>
#include <idist/training/auto_model.hpp>

namespace bench {
namespace {

// On a GPU, a call returns once it is queued.
void finish_on(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).getStream(device).synchronize();
}

at::Tensor floats(std::size_t count, bool is_shared) {
  const auto length = static_cast<std::int64_t>(count);
  return is_shared ? idist::shared_empty({length}) : at::empty({length}, idist::device());
}

}  // namespace

Ranks ranks_of_job() {
  return {idist::get_rank(), idist::get_world_size(), [] { idist::barrier(); },
          [](std::span<double> values) {
            idist::all_reduce(at::from_blob(values.data(), {std::ssize(values)}, at::kDouble), idist::Op::Max);
          }};
}

Trial collective_trial(Operation operation, const Pattern& pattern, bool is_shared) {
  const at::Tensor input = floats(pattern.inputs(), is_shared);
  const at::Tensor output = pattern.is_in_place() ? input : floats(pattern.outputs(), is_shared);
  const c10::Device device = input.device();
  return {
      .prepare =
          [=, host = input.cpu()](int round) {
            pattern.fill(host.data_ptr<float>(), round);
            if (!device.is_cpu()) input.copy_(host);
          },
      .call =
          [=] {
            if (operation == Operation::AllReduce) idist::all_reduce(input);
            if (operation == Operation::Broadcast) idist::broadcast(input);
            if (operation == Operation::AllGather) idist::all_gather_into(output, input);
            if (operation == Operation::ReduceScatter) idist::reduce_scatter_into(output, input);
            if (operation == Operation::Barrier) idist::barrier();
            finish_on(device);
          },
      .check = [=](int round) { pattern.check((device.is_cpu() ? output : output.cpu()).data_ptr<float>(), round); }};
}

std::pair<Trial, std::size_t> training_trial() {
  using namespace torch::nn;
  constexpr int batch = 64;
  auto model = idist::auto_model(Sequential(Linear(784, 512), ReLU(), Linear(512, 512), ReLU(), Linear(512, 10)));
  const std::vector<at::Tensor> parameters = model->parameters();
  const auto optimizer = std::make_shared<torch::optim::SGD>(parameters, 0.01);
  const at::Tensor images = at::empty({batch, 784}, idist::device());
  const at::Tensor labels = at::empty({batch}, at::TensorOptions(at::kLong).device(idist::device()));
  at::manual_seed(idist::get_rank());
  std::size_t bytes = 0;
  for (const at::Tensor& parameter : parameters) bytes += parameter.nbytes();
  return {{.prepare =
               [=](int) {
                 images.normal_();
                 labels.random_(10);
               },
           .call =
               [=]() mutable {
                 optimizer->zero_grad();
                 at::cross_entropy_loss(model(images), labels).backward();
                 optimizer->step();
                 finish_on(images.device());
               },
           .check =
               [=](int) {
                 const at::Tensor own = parameters.back().detach();
                 if (!idist::broadcast(own.clone()).equal(own)) {
                   throw std::runtime_error("the model of rank " + std::to_string(idist::get_rank()) +
                                            " differs from rank 0's");
                 }
               }},
          bytes};
}

}  // namespace bench
