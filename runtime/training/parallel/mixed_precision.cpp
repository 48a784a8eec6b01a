#include <ATen/autocast_mode.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/training/mixed_precision.hpp>
#include <idist/training/optimizer.hpp>
#include <limits>
#include <nlohmann/json.hpp>
#include <tuple>
#include "runtime/collectives/lazy_device.hpp"

namespace idist {
namespace {

// Returns a number that is not 0 if any value is infinite or NaN, on a device of theirs; or nothing if there are none.
at::Tensor unscale_gradients(torch::optim::Optimizer& optimizer, double scale) {
  std::map<std::pair<std::string, at::ScalarType>, std::vector<at::Tensor>> by_kind;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const at::Tensor& gradient = parameter.grad();
      if (!gradient.defined()) continue;
      if (gradient.scalar_type() == at::kHalf) {
        throw Error("GradScaler cannot unscale float16 gradients; keep the parameters in float32 and use Autocast");
      }
      by_kind[{gradient.device().str(), gradient.scalar_type()}].push_back(gradient.is_sparse() ? gradient._values()
                                                                                                : gradient);
    }
  }
  const c10::NoGradGuard no_grad;
  at::Tensor overflowed;
  for (const auto& [kind, gradients] : by_kind) {
    const auto options = at::TensorOptions(gradients.front().device()).dtype(at::kFloat);
    at::Tensor found = at::zeros({1}, options);
    if (detail::is_lazy(options.device())) {
      // Its compiler fuses these, and its own kernel for them takes only float32.
      for (const at::Tensor& gradient : gradients) found.add_(gradient.mul_(1 / scale).isfinite().all().logical_not());
    } else {
      at::_amp_foreach_non_finite_check_and_unscale_(gradients, found, at::full({1}, 1 / scale, options));
    }
    overflowed = overflowed.defined() ? overflowed.add_(found.to(overflowed.device())) : found;
  }
  return overflowed;
}

}  // namespace

Autocast::Autocast(const AutocastOptions& options)
    : device_type_(options.device_type.value_or(device().type())),
      was_enabled_(at::autocast::is_autocast_enabled(device_type_)),
      earlier_dtype_(at::autocast::get_autocast_dtype(device_type_)) {
  const at::ScalarType dtype =
      options.dtype.value_or(device_type_ == c10::kCPU || device_type_ == c10::kXLA ? at::kBFloat16 : at::kHalf);
  if (dtype != at::kHalf && dtype != at::kBFloat16)
    throw Error(c10::str("Autocast takes Half or BFloat16, not ", dtype));
  // The cache holds casts of weights, whatever their dtype.
  if (dtype != earlier_dtype_) at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(device_type_, options.enabled);
  at::autocast::set_autocast_dtype(device_type_, dtype);
  at::autocast::increment_nesting();
}

Autocast::~Autocast() {
  // A cached cast would outlive the next update of its weight.
  if (at::autocast::decrement_nesting() == 0 || at::autocast::get_autocast_dtype(device_type_) != earlier_dtype_) {
    at::autocast::clear_cache();
  }
  at::autocast::set_autocast_enabled(device_type_, was_enabled_);
  at::autocast::set_autocast_dtype(device_type_, earlier_dtype_);
}

GradScaler::GradScaler(const GradScalerOptions& options) : options_(options), scale_(options.init_scale) {
  const bool valid = options.init_scale > 0 && options.growth_factor > 1 && options.backoff_factor > 0 &&
                     options.backoff_factor < 1 && options.growth_interval > 0;
  if (!valid) {
    throw Error("GradScaler needs init_scale > 0, growth_factor > 1, 0 < backoff_factor < 1 and growth_interval > 0");
  }
}

bool GradScaler::Progress::overflowed() {
  if (!answer) answer = found_overflow.defined() && found_overflow.item<float>() != 0;
  return *answer;
}

at::Tensor GradScaler::scale(const at::Tensor& loss) const { return options_.enabled ? loss * scale_ : loss; }

void GradScaler::unscale(torch::optim::Optimizer& optimizer) {
  if (!options_.enabled) return;
  if (unscaled_.contains(&optimizer))
    throw Error("these gradients are unscaled already; call GradScaler::update() first");
  if (auto* core = dynamic_cast<detail::OptimizerCore*>(&optimizer)) core->combine();
  unscaled_[&optimizer] = {.found_overflow = unscale_gradients(optimizer, scale_)};
}

bool GradScaler::step(torch::optim::Optimizer& optimizer) {
  if (options_.enabled) {
    if (!unscaled_.contains(&optimizer)) unscale(optimizer);
    Progress& progress = unscaled_[&optimizer];
    if (std::exchange(progress.stepped, true))
      throw Error("this optimizer has stepped already; call GradScaler::update() first");
    if (progress.overflowed()) {
      if (auto* core = dynamic_cast<detail::OptimizerCore*>(&optimizer)) core->end_step();
      return false;
    }
  }
  optimizer.step();
  return true;
}

void GradScaler::update() {
  if (!options_.enabled) return;
  if (unscaled_.empty()) throw Error("GradScaler::update() has nothing to go by; call step() first");
  if (std::ranges::any_of(unscaled_, [](auto& entry) { return entry.second.overflowed(); })) {
    scale_ = std::max<double>(scale_ * options_.backoff_factor, std::numeric_limits<float>::min());
    good_steps_ = 0;
  } else if (++good_steps_ >= options_.growth_interval) {
    if (scale_ * options_.growth_factor <= std::numeric_limits<float>::max()) scale_ *= options_.growth_factor;
    good_steps_ = 0;
  }
  unscaled_.clear();
}

nlohmann::json GradScaler::state() const { return {{"scale", scale_}, {"good_steps", good_steps_}}; }

void GradScaler::load_state(const nlohmann::json& state) {
  std::tie(scale_, good_steps_) =
      std::pair(state.at("scale").get<double>(), state.at("good_steps").get<std::int64_t>());
}

detail::TrackedObjects GradScaler::missed_state(const Group& /*joining*/) {
  return {{"scaler", {detail::own_state_of(*this)}}};
}

}  // namespace idist
