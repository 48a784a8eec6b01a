// What the model wrappers have in common. Not part of the API.
#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <idist/error.hpp>
#include <memory>
#include <type_traits>
#include <utility>

#pragma GCC visibility push(default)
namespace idist::detail {

// LibTorch programs hold a model by value, in a shared_ptr or in a TORCH_MODULE holder.
template <class Model>
auto share(Model&& model) {
  using Plain = std::remove_cvref_t<Model>;
  if constexpr (std::derived_from<Plain, torch::nn::Module>) {
    return std::make_shared<Plain>(std::forward<Model>(model));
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
  /// The wrapped module. Calling its forward() directly bypasses the wrapper.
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
