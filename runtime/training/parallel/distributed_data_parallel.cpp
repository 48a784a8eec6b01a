// What stands behind DistributedDataParallel.
#include <ATen/core/functional.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <idist/context.hpp>
#include <idist/training/auto_model.hpp>
#include <idist/training/sync_batch_norm.hpp>

#include "runtime/training/parallel/join.hpp"
#include "runtime/training/parallel/reducer.hpp"

namespace idist::detail {
namespace {

// Routes all outputs through one node, so that a backward pass also reaches what is behind an output that the loss
// ignores. The other ranks may use that output, and wait for this rank's buckets and SyncBatchNorm layers.
struct Sink : torch::autograd::Function<Sink> {
  using Tensors = torch::autograd::variable_list;
  static Tensors forward(torch::autograd::AutogradContext* context, at::TensorList outputs) {
    context->set_materialize_grads(false);
    return c10::fmap(outputs, [](const at::Tensor& output) { return output.clone(); });
  }
  static Tensors backward(torch::autograd::AutogradContext* /*context*/, Tensors gradients) { return gradients; }
};

class ReplicaSynchronizer final : public Synchronizer, public std::enable_shared_from_this<ReplicaSynchronizer> {
 public:
  ReplicaSynchronizer(const std::shared_ptr<torch::nn::Module>& module, const DdpOptions& options)
      : has_sink_(options.find_unused_parameters), replica_(module, options.group), reducer_(replica_, options) {}

  void after_forward(const std::vector<at::Tensor*>& outputs) override {
    if (!c10::GradMode::is_enabled()) return;
    // No hook would ever run.
    if (std::ranges::none_of(replica_.parameters(), [](const auto& each) { return each.second.requires_grad(); }))
      replica_.check_no_new_parameters();
    if (has_sink_ && reducer_.is_averaging) route_through_sink(outputs);
  }

  bool set_averaging(bool on) override { return std::exchange(reducer_.is_averaging, on); }

  void join(const std::function<void()>& loop, const JoinOptions& options) override {
    for (const auto& layer : replica_.module().named_modules("", /*include_self=*/false)) {
      if (layer.value()->as<SyncBatchNorm>() != nullptr && layer.value()->is_training()) {
        throw Error("join() cannot stand in for the SyncBatchNorm '" + layer.key() + "'; pass empty batches instead");
      }
    }
    Join(replica_.group(), options).run(loop);
  }

 private:
  void route_through_sink(std::vector<at::Tensor*> outputs) {
    std::erase_if(outputs, [](const at::Tensor* output) { return !output->requires_grad(); });
    if (outputs.empty()) return;
    const auto roots = c10::fmap(outputs, [](const at::Tensor* output) { return *output; });
    const auto routed = Sink::apply(at::TensorList(roots));
    for (std::size_t index = 0; index < outputs.size(); ++index) *outputs[index] = routed[index];
    after_node(*routed.front().grad_fn(), [weak = weak_from_this()] {
      // It is not empty under autograd::grad(), which gives the parameters nothing.
      const bool accumulates = torch::autograd::get_current_graph_task_exec_info()->empty();
      if (const auto self = weak.lock(); self && accumulates) self->reducer_.on_output_gradient();
    });
  }

  bool has_sink_;
  Replica replica_;
  Reducer reducer_;
};

struct LoneSynchronizer final : Synchronizer {
  void after_forward(const std::vector<at::Tensor*>& /*outputs*/) override {}
  bool set_averaging(bool on) override { return on; }
  void join(const std::function<void()>& loop, const JoinOptions& /*options*/) override { loop(); }

  std::shared_ptr<void> watch;
};

}  // namespace

std::shared_ptr<Synchronizer> make_synchronizer(const std::shared_ptr<torch::nn::Module>& module,
                                                const DdpOptions& options) {
  if (options.group.is_member() && options.group.size() > 1)
    return std::make_shared<ReplicaSynchronizer>(module, options);
  auto lone = std::make_shared<LoneSynchronizer>();
  lone->watch = watch_model(module, options.group);
  return lone;
}

}  // namespace idist::detail
