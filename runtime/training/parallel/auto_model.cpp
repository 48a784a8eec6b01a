// What auto_model chooses.
#include <idist/context.hpp>
#include <idist/training/auto_model.hpp>
#include <idist/training/sync_batch_norm.hpp>

#include "runtime/collectives/lazy_device.hpp"
#include "runtime/supervision/warning.hpp"
#include "runtime/training/replicas/gradient_hook.hpp"
#include "runtime/training/replicas/membership.hpp"
#include "runtime/training/replicas/replica.hpp"

namespace idist::detail {
namespace {

bool can_be_cloned(const torch::nn::Module& module) try {
  module.clone();
  return true;
} catch (const c10::Error&) {
  return false;
}

// One whose gradients the optimizer averages.
struct OptimizersReplica {
  OptimizersReplica(const std::shared_ptr<torch::nn::Module>& module, const Group& group) : replica(module, group) {
    for (const auto& [_, parameter] : replica.parameters())
      hooks.emplace_back(parameter, [this] { replica.has_local_gradients = true; });
  }
  Replica replica;
  std::list<GradientHook> hooks;
};

}  // namespace

Parallelism prepare_model(torch::nn::Module& module, const ModelOptions& options) {
  const Group& group = options.ddp.group;
  if (options.sync_bn) convert_sync_batchnorm(module, group);
  module.to(device());

  if (group.is_member() && group.size() > 1) {
    return model_name() == "horovod-dist" ? Parallelism::Horovod : Parallelism::DistributedDataParallel;
  }
  if (get_world_size() > 1 || device().is_cpu() || is_lazy(device())) return Parallelism::None;
  const std::vector<c10::Device> gpus = visible_gpus();
  if (gpus.size() < 2) return Parallelism::None;
  if (can_be_cloned(module)) return Parallelism::DataParallel;
  warn(c10::str("using 1 of ", gpus.size(), " GPUs, since ", module.name(),
                " is no torch::nn::Cloneable; start one process per GPU to use them all"));
  return Parallelism::None;
}

std::shared_ptr<void> watch_model(const std::shared_ptr<torch::nn::Module>& module, const Group& group) {
  if (!check_joined("auto_model")) {
    const auto hooks = std::make_shared<std::list<GradientHook>>();
    for (const at::Tensor& parameter : module->parameters()) {
      // The program may have wrapped the module again since.
      const auto check = [address = parameter.unsafeGetTensorImpl()] {
        check_made_in_job(Replica::holding(address) != nullptr, "auto_model");
      };
      hooks->emplace_back(parameter, check);
    }
    return hooks;
  }
  if (group.is_member() && group.size() > 1) return std::make_shared<OptimizersReplica>(module, group);
  if (get_world_size() > 1) allow_to_differ(module->parameters());
  return nullptr;
}

}  // namespace idist::detail
