#include <ATen/core/functional.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include <idist/context.hpp>
#include <idist/training/optimizer.hpp>
#include <idist/values.hpp>

#include "runtime/collectives/lazy_device.hpp"
#include "runtime/training/checkpoint/optimizer_entry.hpp"
#include "runtime/training/checkpoint/optimizer_kinds.hpp"
#include "runtime/training/data/running_pass.hpp"
#include "runtime/training/parallel/fusion.hpp"
#include "runtime/training/parallel/join.hpp"
#include "runtime/training/parallel/shards.hpp"
#include "runtime/training/replicas/membership.hpp"
#include "runtime/training/replicas/replica.hpp"

namespace idist::detail {
namespace {

std::vector<Replica*> replicas_in(const torch::optim::Optimizer& optimizer) {
  std::vector<Replica*> replicas;
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    Replica* replica = Replica::holding(parameter.unsafeGetTensorImpl());
    if (replica != nullptr && std::ranges::count(replicas, replica) == 0) replicas.push_back(replica);
  }
  return replicas;
}

// On horovod.
std::vector<at::Tensor> combined_by(const torch::optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters = parameters_of(optimizer);
  std::erase_if(parameters, [](const at::Tensor& each) {
    return is_allowed_to_differ(each) && !Replica::holding(each.unsafeGetTensorImpl());
  });
  return parameters;
}

// On XLA, as in ignite, it is enough to move a model and to pass its optimizer to auto_optim.
bool leaves_averaging_to(const torch::optim::Optimizer& optimizer) {
  if (model_name() != "xla-dist") return model_name() == "horovod-dist";
  return replicas_in(optimizer).empty() && std::ranges::none_of(parameters_of(optimizer), is_allowed_to_differ);
}

// Gives the idle ranks the source's rates and gradients, which the program may have clipped.
void share_step(torch::optim::Optimizer& optimizer, const Join& join, const Group& group) {
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  const std::unordered_set<const void*> replicated = replicated_parameters(group);
  const std::vector<bool> mine = c10::fmap(parameters, [&](const at::Tensor& parameter) {
    return parameter.grad().defined() && replicated.contains(parameter.unsafeGetTensorImpl());
  });
  const auto [options, has_gradient] = broadcast(std::pair(options_of(optimizer), mine), join.source(), group);
  if (join.is_idle()) set_options(optimizer, options);
  std::vector<at::Tensor> gradients;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    at::Tensor& gradient = parameters[index].mutable_grad();
    if (join.is_idle()) gradient = has_gradient[index] ? at::empty_like(parameters[index]) : at::Tensor();
    if (has_gradient[index]) gradients.push_back(gradient.to_dense());
  }
  broadcast_fused(gradients, join.source(), group);
}

}  // namespace

OptimizerCore::OptimizerCore(OptimOptions options) : options_(std::move(options)), was_made_in_job_(is_initialized()) {
  if (options_.op != Op::Average && options_.op != Op::Sum && options_.op != Op::Adasum) {
    throw Error(
        c10::str("auto_optim combines gradients by average, sum or adasum, not ", Reduction(options_.op).name()));
  }
}

void OptimizerCore::start() {
  const Group& group = options_.group;
  if (options_.shard && kind_of(self()) == nullptr) {
    throw Error(
        "auto_optim can shard SGD, Adam, AdamW, Adagrad and RMSprop, which update each element by itself, but not " +
        type_name_of(self()) + "; leave `shard` out");
  }
  std::ranges::for_each(parameters_of(self()), copy_lazy_gradients);
  combines_ = group.is_member() && group.size() > 1 && leaves_averaging_to(self());
  if (combines_) {
    const PurposeScope scope(Purpose::Wrapping, group);
    const int first = group.ranks().front();
    const at::Tensor state = broadcast(group.rank() == 0 ? save_archive(self()) : at::Tensor(), first, group);
    if (group.rank() > 0) load_archive(self(), state);
    std::vector<at::Tensor> outside = combined_by(self());
    std::erase_if(outside,
                  [](const at::Tensor& each) { return Replica::holding(each.unsafeGetTensorImpl()) != nullptr; });
    broadcast_fused(outside, first, group);
  }
  if (!options_.shard || !group.is_member() || group.size() == 1) return;
  shards_ = std::make_shared<Shards>(self(), group);
  shards();
}

Shards* OptimizerCore::shards() {
  if (shards_) shards_->update(self());
  return shards_.get();
}

void OptimizerCore::require_whole_state() const {
  if (shards_) throw Error("this optimizer's state is sharded over the ranks; save and load it with idist::Checkpoint");
}

void OptimizerCore::combine() {
  // The model may have been wrapped since.
  combines_ = combines_ && leaves_averaging_to(self());
  if (!combines_ || std::exchange(combined_, true)) return;
  const Group& group = options_.group;
  const PurposeScope scope(Purpose::Step, group);
  mark_step();
  const std::vector<at::Tensor> parameters = combined_by(self());
  const bool averages = options_.op == Op::Average;
  const Combination how{averages ? RunningPass::weight(group) : 1, averages ? group.size() : 1.0,
                        averages ? Op::Sum : options_.op, options_.compression};
  const auto gradients = c10::fmap(parameters, [](const at::Tensor& parameter) { return parameter.grad(); });
  const auto combined = reduce_irregular(parameters, gradients, std::vector(parameters.size(), true), how, group);
  for (std::size_t index = 0; index < parameters.size(); ++index) parameters[index].mutable_grad() = combined[index];
  for (Replica* replica : replicas_in(self())) {
    replica->has_local_gradients = false;
    replica->after_pass();
  }
}

// A closure's loss steers line searches, so every rank must see the same.
at::Tensor OptimizerCore::mean_loss(const at::Tensor& loss) {
  const std::vector<Replica*> replicas = replicas_in(self());
  if (!loss.defined() || (!combines_ && (replicas.empty() || replicas.front()->has_local_gradients))) return loss;
  const Group& group = combines_ ? options_.group : replicas.front()->group();
  Join* join = Join::of(group);
  if (join != nullptr) join->announce(JoinCall::Loss, this, loss.numel());
  const PurposeScope scope(Purpose::Step, group);
  const at::Tensor sum = all_reduce(loss.detach().to(at::kCPU, at::kDouble).mul(RunningPass::weight(group)), group);
  return sum.div(join ? join->divisor() : group.size()).to(loss.options());
}

at::Tensor OptimizerCore::take_step(const Closure& closure) {
  if (options_.shard || model_name() == "horovod-dist") check_made_in_job(was_made_in_job_, "auto_optim");
  const auto evaluate = [&] {
    at::Tensor loss = closure ? closure() : at::Tensor();
    // A line search reads numbers that depend on all before them.
    if (closure) mark_step();
    combine();
    end_step();
    // LibTorch's simple optimizers only hand it back.
    return combines_ || kind_of(self()) == nullptr ? mean_loss(loss) : loss;
  };
  if (closure && !shards_) return step_of_base(evaluate);
  at::Tensor loss = (c10::AutoGradMode(true), evaluate());
  if (!shards_) return step_of_base(nullptr);
  if (std::ranges::any_of(replicas_in(self()), &Replica::has_local_gradients)) {
    throw Error("a sharded optimizer needs averaged gradients; end no_sync() before the last backward pass");
  }
  if (Join* join = Join::of(options_.group)) join->announce(JoinCall::Step, this);
  step_shards();
  return loss;
}

void OptimizerCore::step_shards() {
  const PurposeScope scope(Purpose::Step, options_.group);
  if (const Join* join = Join::of(options_.group); join && join->has_idle_ranks())
    share_step(self(), *join, options_.group);
  shards_->step(self(), [&] { step_of_base(nullptr); });
}

TrackedObjects OptimizerCore::missed_state(const Group& /*joining*/) {
  return {{"optimizer", missed_state_of(self())}};
}

std::vector<at::Tensor> OptimizerCore::trained_tensors() { return parameters_of(self()); }

void OptimizerCore::stand_in(JoinCall call, std::int64_t argument) {
  if (call == JoinCall::Loss) {
    const Group& group = replicas_in(self()).front()->group();
    const PurposeScope scope(Purpose::Step, group);
    all_reduce(at::zeros({argument}, at::kDouble), group);
    return;
  }
  const std::vector<at::Tensor> parameters = parameters_of(self());
  const auto own = c10::fmap(parameters, [](const at::Tensor& parameter) { return parameter.grad(); });
  const auto put_back = c10::make_scope_exit([&] {
    for (std::size_t index = 0; index < parameters.size(); ++index) parameters[index].mutable_grad() = own[index];
  });
  step_shards();
}

bool OptimizerCore::stands_in_for(JoinCall call, const Group& joining) const {
  return call == JoinCall::Loss || (call == JoinCall::Step && shards_ && have_same_ranks(options_.group, joining));
}

}  // namespace idist::detail
