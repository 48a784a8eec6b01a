// Built from ordinary tensor operations, since LibTorch's fused kernels for this exist for some GPUs only.
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/container/sequential.h>

#include <idist/collectives.hpp>
#include <idist/error.hpp>
#include <idist/training/sync_batch_norm.hpp>
#include <typeinfo>
#include <utility>

#include "runtime/collectives/extension.hpp"
#include "runtime/training/data/running_pass.hpp"

namespace idist {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Of the joined batch, per channel. The variance is the biased one.
struct Statistics {
  at::Tensor mean;
  at::Tensor variance;
  at::Tensor count;
};

at::Tensor widened(const at::Tensor& tensor) { return tensor.to(at::promote_types(tensor.scalar_type(), at::kFloat)); }

// As [batch, channel, everything else].
at::Tensor by_channel(const at::Tensor& tensor) {
  return widened(tensor.dim() == 2 ? tensor.unsqueeze(2) : tensor.flatten(2));
}

// Combines means and variances rather than sums of squares, which cancel when the mean is large.
Statistics joint_statistics(const at::Tensor& input, const Group& group) {
  const c10::NoGradGuard no_grad;
  const at::Tensor values = by_channel(input);
  const std::int64_t channels = values.size(1);
  const at::Tensor mine = at::zeros({3, channels}, values.options());
  if (values.numel() > 0) {
    const auto [variance, mean] = at::var_mean(values, at::IntArrayRef{0, 2}, /*unbiased=*/false);
    mine[0].fill_(values.numel() / channels);
    mine[1].copy_(mean);
    mine[2].copy_(variance);
  }
  const at::Tensor all = all_gather_into(at::empty({group.size(), 3, channels}, mine.options()), mine, group);
  const at::Tensor counts = all.select(1, 0), means = all.select(1, 1), variances = all.select(1, 2);
  const at::Tensor count = counts.sum(0);
  // Only a rank with hardly any values needs to look, and so to wait for its GPU.
  if (values.numel() <= channels && count[0].item<double>() <= 1) {
    throw Error("SyncBatchNorm needs more than one value per channel, over all ranks, when it trains");
  }
  const at::Tensor mean = (counts * means).sum(0) / count;
  return {mean, (counts * (variances + (means - mean).square())).sum(0) / count, count};
}

struct GroupCapsule : torch::CustomClassHolder {
  explicit GroupCapsule(Group members) : group(std::move(members)) {}
  Group group;
};

struct Normalize : torch::autograd::Function<Normalize> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias, const Statistics& statistics, double eps, const Group& group) {
    context->save_for_backward({input, weight, statistics.mean, (statistics.variance + eps).rsqrt(), statistics.count});
    context->saved_data["group"] = c10::IValue::make_capsule(c10::make_intrusive<GroupCapsule>(group));
    if (input.numel() == 0) return input.clone();
    return at::batch_norm(input, weight, bias, statistics.mean, statistics.variance, /*training=*/false, 0, eps,
                          at::globalContext().userEnabledCuDNN());
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    if (c10::GradMode::is_enabled()) throw Error("SyncBatchNorm has no second derivative, so create_graph cannot work");
    const variable_list saved = context->get_saved_variables();
    const at::Tensor &input = saved[0], &weight = saved[1], &mean = saved[2], &inverse_deviation = saved[3];
    const auto capsule = c10::static_intrusive_pointer_cast<GroupCapsule>(context->saved_data["group"].toCapsule());

    const at::Tensor gradient = by_channel(gradients[0]);
    const at::Tensor normal = (by_channel(input) - mean.unsqueeze(1)).mul_(inverse_deviation.unsqueeze(1));
    // These two stay local, because the model's wrapper averages the gradients of parameters.
    const at::Tensor of_bias = gradient.sum(at::IntArrayRef{0, 2});
    const at::Tensor of_weight = (gradient * normal).sum(at::IntArrayRef{0, 2});
    const detail::PurposeScope scope(detail::Purpose::Backward);
    // A rank's gradients are weighed only when they are averaged, so what it gives to others is weighed here.
    const double share = detail::RunningPass::weight(capsule->group);
    const at::Tensor sums = all_reduce(at::stack({of_bias, of_weight}).mul_(share), capsule->group);
    const at::Tensor means = sums.div_(saved[4] * share).unsqueeze(2);
    const at::Tensor of_input =
        (gradient - means[0]).sub_(normal.mul_(means[1])).mul_((weight * inverse_deviation).unsqueeze(1));
    return {of_input.reshape(input.sizes()).to(input.scalar_type()), of_weight, of_bias, {}, {}, {}};
  }
};

// Calls `fn` with the layer if it is a BatchNorm, or derives from one.
template <class Fn>
void with_batch_norm(torch::nn::Module& layer, const Fn& fn) {
  if (auto* norm = layer.as<torch::nn::BatchNorm1d>()) fn(*norm);
  if (auto* norm = layer.as<torch::nn::BatchNorm2d>()) fn(*norm);
  if (auto* norm = layer.as<torch::nn::BatchNorm3d>()) fn(*norm);
}

struct LayerSlot {
  torch::nn::SequentialImpl* parent;
  std::ptrdiff_t position;
  std::string name;
};

[[noreturn]] void refuse(const std::string& path, const std::string& why) {
  throw Error("cannot convert the layer '" + path + "' to SyncBatchNorm, because " + why +
              "; declare it as idist::SyncBatchNorm, or put a plain BatchNorm in a Sequential");
}

void find_batch_norms(torch::nn::Module& parent, const std::string& prefix, std::vector<LayerSlot>& found) {
  auto* sequence = parent.as<torch::nn::Sequential>();
  std::ptrdiff_t position = 0;
  for (const auto& child : parent.named_children()) {
    const std::string path = prefix + child.key();
    with_batch_norm(*child.value(), [&]<class Norm>(Norm& norm) {
      if (typeid(norm) != typeid(Norm)) refuse(path, "its class " + norm.name() + " may have a forward() of its own");
      if (sequence == nullptr || position >= std::ssize(*sequence) || sequence->ptr(position) != child.value()) {
        refuse(path, parent.name() + " calls it directly");
      }
      found.push_back({sequence, position, child.key()});
    });
    find_batch_norms(*child.value(), path + ".", found);
    ++position;
  }
}

// Registers the old layer's tensors themselves, which an optimizer may already hold.
class Adopter : public SyncBatchNormImpl {
 public:
  template <class Norm>
  Adopter(const Norm& norm, const Group& group) : SyncBatchNormImpl(norm.options, group) {
    weight = parameters_["weight"] = norm.weight;
    bias = parameters_["bias"] = norm.bias;
    if (options.track_running_stats()) {
      running_mean.set_data(norm.running_mean);
      running_var.set_data(norm.running_var);
      num_batches_tracked.set_data(norm.num_batches_tracked);
    }
    Module::train(norm.is_training());
  }
};

}  // namespace

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& options, Group group)
    : NormImplBase(options), group_(std::move(group)) {}

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  if (input.dim() >= 2 && input.size(1) == options.num_features()) return;
  throw Error(c10::str("SyncBatchNorm expects a shape [N, ", options.num_features(), ", ...], not ", input.sizes()));
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  _check_input_dim(input);
  const bool tracks = is_training() && options.track_running_stats();
  double momentum = 0;
  if (tracks) {
    num_batches_tracked += 1;
    momentum = options.momentum() ? *options.momentum() : 1 / num_batches_tracked.item<double>();
  }
  if (!is_training() || !group_.is_member() || group_.size() == 1) {
    return at::batch_norm(input, weight, bias, running_mean, running_var, is_training() || !running_mean.defined(),
                          momentum, options.eps(), at::globalContext().userEnabledCuDNN());
  }

  const Statistics statistics = joint_statistics(input, group_);
  if (tracks) {
    const at::Tensor unbiased = statistics.variance * statistics.count / (statistics.count - 1);
    running_mean.variable_data().lerp_(statistics.mean.to(running_mean.scalar_type()), momentum);
    running_var.variable_data().lerp_(unbiased.to(running_var.scalar_type()), momentum);
  }
  const at::Tensor scale = weight.defined() ? weight.to(statistics.mean.scalar_type()) : at::ones_like(statistics.mean);
  const at::Tensor shift = bias.defined() ? bias.to(statistics.mean.scalar_type()) : at::zeros_like(statistics.mean);
  return Normalize::apply(input, scale, shift, statistics, options.eps(), group_);
}

void SyncBatchNormImpl::pretty_print(std::ostream& stream) const {
  stream << "idist::SyncBatchNorm(" << options.num_features() << ")";
}

void convert_sync_batchnorm(torch::nn::Module& model, const Group& group) {
  with_batch_norm(model, [&](auto&) { refuse(model.name(), "it is the model itself"); });
  std::vector<LayerSlot> found;
  find_batch_norms(model, "", found);
  for (const LayerSlot& layer : found) {
    torch::nn::AnyModule& slot = layer.parent->begin()[layer.position];
    with_batch_norm(*slot.ptr(), [&](const auto& norm) {
      const std::shared_ptr<SyncBatchNormImpl> replacement = std::make_shared<Adopter>(norm, group);
      layer.parent->replace_module(layer.name, replacement);
      slot = replacement;
    });
  }
}

}  // namespace idist
