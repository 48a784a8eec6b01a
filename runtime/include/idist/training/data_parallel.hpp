// One process that splits each batch over several devices.
#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <idist/error.hpp>
#include <idist/training/detail/module.hpp>
#include <idist/training/detail/tensors.hpp>
#include <memory>
#include <optional>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

namespace detail {
class Replicas {
 public:
  Replicas(const std::shared_ptr<torch::nn::Module>& module, std::vector<c10::Device> devices);

  // How many devices get a part of these inputs.
  std::size_t parts(const std::vector<at::Tensor*>& inputs) const;
  void keep_part(const std::vector<at::Tensor*>& inputs, std::size_t part, std::size_t parts) const;
  // Calls `forward` for each part, at the same time, with a replica that is up to date.
  void run(std::size_t parts, const std::function<void(std::size_t, torch::nn::Module&)>& forward) const;
  // Joins all parts' outputs into those of the first.
  void join(const std::vector<std::vector<at::Tensor*>>& outputs) const;

 private:
  std::vector<c10::Device> devices_;
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
};

std::vector<c10::Device> visible_gpus();
}  // namespace detail

/// Cuts the tensors among the inputs along axis 0, runs a replica on each part, and joins the outputs on the first
/// device. Gradients arrive in the module itself, and only the first part changes its buffers.
template <class Module>
class DataParallel : public detail::Holder<Module> {
 public:
  /// Moves the model to the first device. It must derive from torch::nn::Cloneable.
  template <class Model>
  explicit DataParallel(Model model, std::vector<c10::Device> devices = detail::visible_gpus())
      : detail::Holder<Module>(detail::share(std::move(model))), replicas_(this->ptr(), std::move(devices)) {}

  template <class... Inputs>
  auto forward(Inputs&&... inputs) const {
    using Output = std::decay_t<decltype((*this)->forward(std::forward<Inputs>(inputs)...))>;
    if constexpr ((std::copy_constructible<std::decay_t<Inputs>> && ...) &&
                  requires(std::decay_t<Inputs>&... copies) { (*this)->forward(copies...); }) {
      return forward_in_parts<Output>(std::tuple<std::decay_t<Inputs>...>(inputs...));
    } else {
      return refuse<Output>();
    }
  }
  template <class... Inputs>
  auto operator()(Inputs&&... inputs) const {
    return forward(std::forward<Inputs>(inputs)...);
  }

 private:
  template <class Output, class Tuple>
  Output forward_in_parts(Tuple whole) const {
    const std::size_t parts = replicas_.parts(detail::tensors_in(whole));
    std::vector<Tuple> inputs(parts, whole);
    for (std::size_t part = 0; part < parts; ++part) replicas_.keep_part(detail::tensors_in(inputs[part]), part, parts);

    std::vector<std::optional<Output>> outputs(parts);
    replicas_.run(parts, [&](std::size_t part, torch::nn::Module& replica) {
      const auto call = [&](auto&... input) { return dynamic_cast<Module&>(replica).forward(input...); };
      outputs[part].emplace(std::apply(call, inputs[part]));
    });

    std::vector<std::vector<at::Tensor*>> tensors;
    tensors.reserve(parts);
    for (auto& output : outputs) tensors.push_back(detail::tensors_in(output));
    replicas_.join(tensors);
    return std::move(*outputs.front());
  }

  // No static_assert, since auto_model compiles this class for every model.
  template <class Output>
  static Output refuse() {
    throw Error("DataParallel needs inputs that can be copied; start one process per GPU instead");
  }

  detail::Replicas replicas_;
};

template <class Model>
DataParallel(Model, std::vector<c10::Device> = {}) -> DataParallel<detail::ModuleOf<Model>>;

}  // namespace idist
#pragma GCC visibility pop
