#include <ATen/DeviceAccelerator.h>
#include <ATen/ThreadLocalState.h>
#include <ATen/core/functional.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <future>
#include <idist/training/data_parallel.hpp>
#include <utility>

#include "runtime/training/replicas/state.hpp"

namespace idist::detail {
namespace {

// Gives the replica the original's values and modes. Its parameters become copies in the autograd graph, so their
// gradients flow to the original.
void refresh(torch::nn::Module& replica, const torch::nn::Module& original, c10::Device device) {
  const NamedTensors targets = state_of(replica);
  const NamedTensors sources = state_of(original);
  if (targets.size() != sources.size()) throw Error("DataParallel's model gained or lost tensors after it was wrapped");
  for (std::size_t index = 0; index < sources.size(); ++index) {
    const at::Tensor& target = targets[index].second;
    const at::Tensor& source = sources[index].second;
    const at::Tensor copy = source.to(device, source.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    target.detach_();
    target.set_data(copy);
    if (copy.requires_grad())
      torch::autograd::impl::set_gradient_edge(target, torch::autograd::impl::gradient_edge(copy));
  }
  replica.train(original.is_training());
  const auto originals = original.modules(/*include_self=*/false);
  const auto replicas = replica.modules(/*include_self=*/false);
  for (std::size_t index = 0; index < originals.size(); ++index)
    replicas[index]->train(originals[index]->is_training());
}

}  // namespace

std::vector<c10::Device> visible_gpus() {
  std::vector<c10::Device> gpus;
  const std::optional<c10::DeviceType> type = at::accelerator::getAccelerator();
  for (c10::DeviceIndex index = 0; type && index < at::accelerator::deviceCount(); ++index) {
    gpus.emplace_back(*type, index);
  }
  return gpus;
}

Replicas::Replicas(const std::shared_ptr<torch::nn::Module>& module, std::vector<c10::Device> devices)
    : devices_(std::move(devices)), modules_{module} {
  if (devices_.empty()) throw Error("DataParallel has no device: no GPU is visible, and none was listed");
  module->to(devices_.front());
  try {
    while (modules_.size() < devices_.size()) modules_.push_back(module->clone(devices_[modules_.size()]));
  } catch (const c10::Error& error) {
    throw Error(c10::str("DataParallel cannot copy ", module->name(), ": ", error.what_without_backtrace()));
  }
}

std::size_t Replicas::parts(const std::vector<at::Tensor*>& inputs) const {
  std::optional<std::int64_t> rows;
  for (const at::Tensor* input : inputs) {
    if (input->dim() > 0) rows = std::min(rows.value_or(input->size(0)), input->size(0));
  }
  return std::clamp<std::size_t>(rows.value_or(1), 1, devices_.size());
}

void Replicas::keep_part(const std::vector<at::Tensor*>& inputs, std::size_t part, std::size_t parts) const {
  for (at::Tensor* input : inputs) {
    if (input->dim() > 0) *input = input->tensor_split(static_cast<std::int64_t>(parts))[part];
    *input = input->to(devices_[part]);
  }
}

void Replicas::run(std::size_t parts, const std::function<void(std::size_t, torch::nn::Module&)>& forward) const {
  for (std::size_t part = 1; part < parts; ++part) refresh(*modules_[part], *modules_.front(), devices_[part]);

  // Carries the gradient mode and autocast to the other threads.
  const at::ThreadLocalState caller;
  std::vector<std::future<void>> others;
  for (std::size_t part = 1; part < parts; ++part) {
    others.push_back(std::async(std::launch::async, [&, part] {
      const at::ThreadLocalStateGuard state(caller);
      const c10::DeviceGuard device(devices_[part]);
      forward(part, *modules_[part]);
    }));
  }
  const c10::DeviceGuard device(devices_.front());
  forward(0, *modules_.front());
  for (auto& other : others) other.get();
}

void Replicas::join(const std::vector<std::vector<at::Tensor*>>& outputs) const {
  const std::vector<at::Tensor*>& first = outputs.front();
  if (first.empty() || std::ranges::any_of(outputs, [&](const auto& part) { return part.size() != first.size(); })) {
    throw Error("DataParallel needs the same tensors from each part of the batch; a struct lists them in tensors()");
  }
  for (std::size_t index = 0; index < first.size(); ++index) {
    const auto piece = [&](const auto& part) { return at::atleast_1d(part[index]->to(devices_.front())); };
    *first[index] = at::cat(c10::fmap(outputs, piece));
  }
}

}  // namespace idist::detail
