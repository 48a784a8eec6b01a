// An optimizer that suits the job it finds itself in.
#pragma once

#include <torch/optim/optimizer.h>

#include <concepts>
#include <idist/group.hpp>
#include <idist/op.hpp>
#include <idist/training/compression.hpp>
#include <utility>

#pragma GCC visibility push(default)
namespace idist {

/// These apply on the backend horovod only.
struct OptimOptions {
  /// Op::Average, Op::Sum or Op::Adasum.
  Op op = Op::Average;
  Compression compression = Compression::None;
  Group group;
};

namespace detail {
class GradientCombiner {
 public:
  GradientCombiner(torch::optim::Optimizer& optimizer, OptimOptions options);

  // Does nothing if it has been called since the last end_step().
  void combine(torch::optim::Optimizer& optimizer);
  void end_step() { combined_ = false; }
  bool combines() const { return active_; }
  // A closure's loss steers line searches, so every rank must see the same.
  at::Tensor mean_loss(const at::Tensor& loss) const;

 private:
  OptimOptions options_;
  bool active_;
  bool combined_ = false;
};
}  // namespace detail

/// The result of auto_optim: a `Base` in every respect.
template <std::derived_from<torch::optim::Optimizer> Base>
class AutoOptimizer : public Base, public detail::GradientCombiner {
 public:
  AutoOptimizer(Base&& optimizer, OptimOptions options)
      : Base(std::move(optimizer)), detail::GradientCombiner(*this, std::move(options)) {}

  /// On horovod, averages the gradients now instead of in step(), so that they can be clipped.
  void synchronize() { combine(*this); }

  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    if (closure && combines()) {
      return Base::step([&] {
        const at::Tensor loss = closure();
        synchronize();
        end_step();
        return mean_loss(loss);
      });
    }
    synchronize();
    end_step();
    return Base::step(std::move(closure));
  }
};

/// On the backend horovod, gives every rank the first rank's optimizer state and makes step() average the gradients.
/// On the others the model does the averaging, and the optimizer behaves as before.
template <std::derived_from<torch::optim::Optimizer> Base>
AutoOptimizer<Base> auto_optim(Base optimizer, OptimOptions options = {}) {
  return {std::move(optimizer), std::move(options)};
}

}  // namespace idist
#pragma GCC visibility pop
