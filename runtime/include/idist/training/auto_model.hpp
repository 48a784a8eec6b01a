// A model that suits the job it finds itself in.
#pragma once

#include <concepts>
#include <functional>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/training/data_parallel.hpp>
#include <idist/training/distributed_data_parallel.hpp>
#include <optional>
#include <utility>

#pragma GCC visibility push(default)
namespace idist {

struct ModelOptions {
  /// Calls convert_sync_batchnorm on the model.
  bool sync_bn = false;
  DdpOptions ddp;
};

/// What auto_model chose.
enum class Parallelism { None, DistributedDataParallel, DataParallel, Horovod };

namespace detail {
Parallelism prepare_model(torch::nn::Module& module, const ModelOptions& options);
// For a model that is no DistributedDataParallel. While the result lives, mistakes with the model are noticed.
std::shared_ptr<void> watch_model(const std::shared_ptr<torch::nn::Module>& module, const Group& group);
}  // namespace detail

/// The result of auto_model. Its members mean what they do in DistributedDataParallel, also where they have no work.
template <class Module>
class AutoModel : public detail::Holder<Module> {
 public:
  AutoModel(std::shared_ptr<Module> module, const ModelOptions& options)
      : detail::Holder<Module>(std::move(module)),
        group_(options.ddp.group),
        device_(idist::device()),
        parallelism_(detail::prepare_model(**this, options)) {
    if (parallelism_ == Parallelism::DistributedDataParallel) ranks_.emplace(this->ptr(), options.ddp);
    if (!ranks_) watch_ = detail::watch_model(this->ptr(), group_);
    if (parallelism_ == Parallelism::DataParallel) gpus_.emplace(this->ptr());
  }

  /// Inputs that are tensors are moved to the model's device.
  template <class... Inputs>
  auto forward(Inputs&&... inputs) const {
    if (gpus_) return gpus_->forward(std::forward<Inputs>(inputs)...);
    if (ranks_) return ranks_->forward(placed(std::forward<Inputs>(inputs))...);
    return (*this)->forward(placed(std::forward<Inputs>(inputs))...);
  }
  template <class... Inputs>
  auto operator()(Inputs&&... inputs) const {
    return forward(std::forward<Inputs>(inputs)...);
  }

  NoSync no_sync() const { return ranks_ ? ranks_->no_sync() : NoSync(nullptr); }

  void join(const std::function<void()>& loop, const JoinOptions& options = {}) const {
    if (parallelism_ == Parallelism::Horovod) {
      throw Error("join() does not work on the backend horovod, where the optimizer averages; choose another backend");
    }
    ranks_ ? ranks_->join(loop, options) : loop();
  }

  void sync_buffers() const { detail::broadcast_buffers(**this, group_); }

  Parallelism parallelism() const { return parallelism_; }

 private:
  template <class Input>
  decltype(auto) placed(Input&& input) const {
    if constexpr (std::same_as<std::remove_cvref_t<Input>, at::Tensor>) {
      return input.defined() ? input.to(device_, input.scalar_type(), /*non_blocking=*/!device_.is_cpu()) : input;
    } else {
      return std::forward<Input>(input);
    }
  }

  Group group_;
  c10::Device device_;
  Parallelism parallelism_;
  std::optional<DistributedDataParallel<Module>> ranks_;
  std::optional<DataParallel<Module>> gpus_;
  std::shared_ptr<void> watch_;
};

/// Moves a module, also of TorchScript, or a holder or shared_ptr to device(). While the result lives, the module
/// trains as one model across the job. Collective.
template <class Model>
// NOLINTNEXTLINE(performance-unnecessary-value-param): a module given by value is moved
[[nodiscard]] auto auto_model(Model model, const ModelOptions& options = {}) {
  static_assert(detail::Wrappable<Model>,
                "auto_model takes a module, also of TorchScript, or its holder or shared_ptr");
  if constexpr (detail::Wrappable<Model>) {
    return AutoModel<detail::ModuleOf<Model>>(detail::share(std::move(model)), options);
  } else {
    return AutoModel<torch::nn::Module>(nullptr, options);
  }
}

}  // namespace idist
#pragma GCC visibility pop
