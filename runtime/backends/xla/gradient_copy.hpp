// Autograd keeps a gradient as it comes unless its strides differ from the parameter's, and XLA's never do. So it keeps
// an expanded view too, such as that of a sum, and any change of that in place gives wrong numbers.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <algorithm>

namespace idist::detail::xla {

struct GradientCopy {
  at::TensorBase operator()(const at::TensorBase& gradient) const {
    return gradient.defined() && gradient.is_xla() ? at::Tensor(gradient).clone() : at::Tensor();
  }
};

// Has a leaf on XLA get a copy of each gradient, which costs that device nothing. The leaf may be frozen for now.
inline void copy_gradients_of(const at::TensorBase& leaf) {
  if (!leaf.is_xla() || leaf.is_inference() || leaf.grad_fn()) return;
  const auto& hooks = torch::autograd::impl::materialize_autograd_meta(leaf)->cpp_hooks_list_;
  if (!hooks) torch::autograd::impl::create_cpp_hook(leaf);
  const auto is_copy = [](const auto& hook) { return hook.template target<GradientCopy>() != nullptr; };
  if (std::ranges::none_of(*hooks, is_copy)) hooks->emplace_back(GradientCopy());
}

}  // namespace idist::detail::xla
