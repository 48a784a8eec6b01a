// A call after autograd has added to a parameter's gradient. It belongs to the tensor and not to its node in the graph,
// so it can be set while the parameter is frozen, and outlasts a change of dtype or device.
#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <list>
#include <memory>

namespace idist::detail {

class GradientHook {
 public:
  GradientHook(const at::Tensor& parameter, std::function<void()> callback) {
    auto& slot = torch::autograd::impl::materialize_autograd_meta(parameter)->post_acc_grad_hooks_;
    if (dynamic_cast<Dispatcher*>(slot.get()) == nullptr) slot = std::make_unique<Dispatcher>(std::move(slot));
    callbacks_ = static_cast<Dispatcher&>(*slot).callbacks;
    own_ = callbacks_->insert(callbacks_->end(), std::move(callback));
  }
  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;
  ~GradientHook() { callbacks_->erase(own_); }

  // False if the parameter is part of two wrapped models.
  bool is_alone() const { return callbacks_->size() == 1; }

 private:
  using Callbacks = std::list<std::function<void()>>;

  // A tensor has room for one such hook.
  struct Dispatcher final : torch::autograd::PostAccumulateGradHook {
    explicit Dispatcher(std::unique_ptr<PostAccumulateGradHook> programs) : earlier(std::move(programs)) {}
    void operator()(const at::Tensor& parameter) override {
      if (earlier) (*earlier)(parameter);
      for (const auto& callback : *callbacks) callback();
    }
    std::unique_ptr<PostAccumulateGradHook> earlier;
    std::shared_ptr<Callbacks> callbacks = std::make_shared<Callbacks>();
  };

  std::shared_ptr<Callbacks> callbacks_;
  Callbacks::iterator own_;
};

}  // namespace idist::detail
