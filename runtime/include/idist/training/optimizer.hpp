// An optimizer that suits the job it finds itself in.
#pragma once

#include <torch/optim/optimizer.h>

#include <concepts>
#include <functional>
#include <idist/context.hpp>
#include <idist/group.hpp>
#include <idist/op.hpp>
#include <idist/training/compression.hpp>
#include <idist/training/detail/tracked.hpp>
#include <memory>
#include <typeinfo>
#include <utility>

#pragma GCC visibility push(default)
namespace idist {

struct OptimOptions {
  /// Op::Average, Op::Sum or Op::Adasum. This and `compression` apply on the backend horovod only.
  Op op = Op::Average;
  Compression compression = Compression::None;
  Group group;
  /// Each rank keeps the state for its part of the model, updates that part, and sends it to the others.
  /// For SGD, Adam, AdamW, Adagrad and RMSprop.
  bool shard = false;
};

namespace detail {
class Shards;

// What AutoOptimizer adds to its base.
class OptimizerCore : Joinable {
 public:
  using Closure = torch::optim::Optimizer::LossClosure;

  // On horovod, combines the gradients, unless it has since the last end_step().
  void combine();
  void end_step() { combined_ = false; }
  // Null unless the state is sharded over several ranks.
  Shards* shards();
  virtual const std::type_info& base_type() const = 0;
  virtual void load_base(torch::serialize::InputArchive& archive) = 0;

 protected:
  explicit OptimizerCore(OptimOptions options);
  // Called once the object is complete.
  void start();
  at::Tensor take_step(const Closure& closure);
  void require_whole_state() const;

 private:
  virtual torch::optim::Optimizer& self() = 0;
  virtual at::Tensor step_of_base(const Closure& closure) = 0;
  at::Tensor mean_loss(const at::Tensor& loss);
  void step_shards();

  TrackedObjects missed_state(const Group& joining) override;
  std::vector<at::Tensor> trained_tensors() override;
  void stand_in(JoinCall call, std::int64_t argument) override;
  bool stands_in_for(JoinCall call, const Group& joining) const override;

  OptimOptions options_;
  bool was_made_in_job_;
  bool combines_ = false;
  bool combined_ = false;
  std::shared_ptr<Shards> shards_;
};
}  // namespace detail

/// The result of auto_optim: a `Base` in every respect.
template <std::derived_from<torch::optim::Optimizer> Base>
class AutoOptimizer : public Base, public detail::OptimizerCore {
 public:
  AutoOptimizer(Base&& optimizer, OptimOptions options)
      : Base(std::move(optimizer)), detail::OptimizerCore(std::move(options)) {
    OptimizerCore::start();
  }

  /// On horovod, averages the gradients now instead of in step(), so that they can be clipped.
  void synchronize() { combine(); }

  at::Tensor step(Closure closure = nullptr) override {
    at::Tensor loss = take_step(closure);
    mark_step();
    return loss;
  }

  /// These two throw if the state is sharded, which only a Checkpoint can save.
  void save(torch::serialize::OutputArchive& archive) const override {
    require_whole_state();
    Base::save(archive);
  }
  void load(torch::serialize::InputArchive& archive) override {
    require_whole_state();
    Base::load(archive);
  }

 private:
  const std::type_info& base_type() const override { return typeid(Base); }
  void load_base(torch::serialize::InputArchive& archive) override { Base::load(archive); }
  torch::optim::Optimizer& self() override { return *this; }
  at::Tensor step_of_base(const Closure& closure) override { return Base::step(closure); }
};

/// A line search gets the mean of the ranks' losses, and join() brings the state up to date. On the backend horovod,
/// it also gives every rank the first rank's state, and makes step() average the gradients. So it does on xla-tpu, if
/// no parameter has gone through auto_model. It marks each step.
template <std::derived_from<torch::optim::Optimizer> Base>
AutoOptimizer<Base> auto_optim(Base optimizer, OptimOptions options = {}) {
  return {std::move(optimizer), std::move(options)};
}

}  // namespace idist
#pragma GCC visibility pop
