// What the model wrappers have in common. Not part of the API.
#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <idist/error.hpp>
#include <idist/training/detail/tracked.hpp>
#include <memory>
#include <type_traits>
#include <utility>

#pragma GCC visibility push(default)
namespace idist::detail {

// A TorchScript module as an ordinary one, which has the same tensors under the same names.
template <ScriptModule Script>
class Scripted : public torch::nn::Module {
 public:
  explicit Scripted(Script module) : script(std::move(module)) {
    for (const auto& each : script.named_parameters(/*recurse=*/false)) {
      register_parameter(each.name, each.value, each.value.requires_grad());
    }
    for (const auto& each : script.named_buffers(/*recurse=*/false)) register_buffer(each.name, each.value);
    for (const auto& each : script.named_children()) register_module(each.name, std::make_shared<Scripted>(each.value));
    Module::train(script.is_training());
  }

  c10::IValue forward(std::vector<c10::IValue> inputs) {
    c10::IValue output = script.forward(std::move(inputs));
    keep_buffers();
    return output;
  }
  template <std::convertible_to<c10::IValue>... Inputs>
  c10::IValue forward(Inputs... inputs) {
    return forward(std::vector<c10::IValue>{c10::IValue(std::move(inputs))...});
  }

  void train(bool on = true) override {
    script.train(on);
    Module::train(on);
  }

  Script script;

 private:
  // A script may assign a new tensor to a buffer.
  void keep_buffers() {
    for (const auto& own : named_buffers(/*recurse=*/false)) {
      const at::Tensor current = script.attr(own.key()).toTensor();
      if (current.is_same(own.value())) continue;
      own.value().set_data(current.detach());
      script.setattr(own.key(), own.value());
    }
    for (const auto& child : children()) static_cast<Scripted&>(*child).keep_buffers();
  }
};

template <class T>
concept Wrappable =
    std::derived_from<T, torch::nn::Module> || ScriptModule<T> ||
    std::derived_from<typename T::ContainedType, torch::nn::Module> ||
    (std::derived_from<typename T::element_type, torch::nn::Module> && !std::is_const_v<typename T::element_type>);

// LibTorch programs hold a model by value, in a shared_ptr or in a TORCH_MODULE holder.
template <class Model>
auto share(Model&& model) {
  using Plain = std::remove_cvref_t<Model>;
  if constexpr (std::derived_from<Plain, torch::nn::Module>) {
    return std::make_shared<Plain>(std::forward<Model>(model));
  } else if constexpr (ScriptModule<Plain>) {
    return std::make_shared<Scripted<Plain>>(std::forward<Model>(model));
  } else if constexpr (requires { model.is_empty(); }) {
    if (model.is_empty()) throw Error("the model's holder is empty; construct the module first");
    return model.ptr();
  } else {
    if (!model) throw Error("the model's pointer is null; construct the module first");
    return std::shared_ptr<typename Plain::element_type>(std::forward<Model>(model));
  }
}

template <class Model>
using ModuleOf = typename decltype(share(std::declval<Model>()))::element_type;

// Makes a wrapper read like LibTorch's holders.
template <class Module>
class Holder {
 public:
  /// The wrapped module.
  Module* operator->() const { return module_.get(); }
  Module& operator*() const { return *module_; }
  const std::shared_ptr<Module>& ptr() const { return module_; }

 protected:
  explicit Holder(std::shared_ptr<Module> module) : module_(std::move(module)) {}

 private:
  std::shared_ptr<Module> module_;
};

}  // namespace idist::detail
#pragma GCC visibility pop
