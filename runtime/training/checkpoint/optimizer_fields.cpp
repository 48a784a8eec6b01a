#include "runtime/training/checkpoint/optimizer_fields.hpp"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <idist/training/checkpoint_error.hpp>
#include <idist/values.hpp>
#include <tuple>

namespace idist::detail {
namespace {

namespace optim = torch::optim;

auto tie_fields(optim::SGDOptions& o) {
  return std::tie(o.lr(), o.momentum(), o.dampening(), o.weight_decay(), o.nesterov());
}
auto tie_fields(optim::AdamOptions& o) { return std::tie(o.lr(), o.betas(), o.eps(), o.weight_decay(), o.amsgrad()); }
auto tie_fields(optim::AdamWOptions& o) { return std::tie(o.lr(), o.betas(), o.eps(), o.weight_decay(), o.amsgrad()); }
auto tie_fields(optim::AdagradOptions& o) {
  return std::tie(o.lr(), o.lr_decay(), o.weight_decay(), o.initial_accumulator_value(), o.eps());
}
auto tie_fields(optim::RMSpropOptions& o) {
  return std::tie(o.lr(), o.alpha(), o.eps(), o.weight_decay(), o.momentum(), o.centered());
}

std::vector<at::Tensor*> tensors_in(optim::SGDParamState& s) { return {&s.momentum_buffer()}; }
std::vector<at::Tensor*> tensors_in(optim::AdamParamState& s) {
  return {&s.exp_avg(), &s.exp_avg_sq(), &s.max_exp_avg_sq()};
}
std::vector<at::Tensor*> tensors_in(optim::AdamWParamState& s) {
  return {&s.exp_avg(), &s.exp_avg_sq(), &s.max_exp_avg_sq()};
}
std::vector<at::Tensor*> tensors_in(optim::AdagradParamState& s) { return {&s.sum()}; }
std::vector<at::Tensor*> tensors_in(optim::RMSpropParamState& s) {
  return {&s.square_avg(), &s.momentum_buffer(), &s.grad_avg()};
}

std::string field_name(std::size_t parameter, std::size_t field) {
  return std::to_string(parameter) + "." + std::to_string(field);
}

// The first of the named tensors is JSON: `kind`, each group's `options`, and each parameter's shape and step. The step
// is null if the parameter has no state.
template <class Options, class State>
struct Kind {
  const char* name;

  static bool fits(optim::Optimizer& optimizer) {
    const auto has_options = [](auto& group) { return group.has_options() && is<Options>(group.options()); };
    return std::ranges::all_of(optimizer.param_groups(), has_options) &&
           std::ranges::all_of(optimizer.state(), [](auto& each) { return is<State>(*each.second); });
  }

  template <class Exact, class Object>
  static bool is(const Object& object) {
    return typeid(object) == typeid(Exact);
  }

  nlohmann::json outline(optim::Optimizer& optimizer) const {
    std::vector<std::int64_t> sizes;
    for (auto& group : optimizer.param_groups()) {
      sizes.push_back(std::ssize(group.params()));
      for (const at::Tensor& parameter : group.params()) sizes.push_back(parameter.numel());
    }
    return {name, sizes};
  }

  NamedTensors save(optim::Optimizer& optimizer, std::unordered_set<const void*>& replicas) const {
    NamedTensors fields(1);
    nlohmann::json options = nlohmann::json::array(), steps = nlohmann::json::array();
    for (auto& group : optimizer.param_groups()) {
      std::apply([&](auto&... each) { options.push_back(std::tuple(each...)); },
                 tie_fields(static_cast<Options&>(group.options())));
      for (const at::Tensor& parameter : group.params()) {
        const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
        nlohmann::json& step = steps.emplace_back();
        if (found == optimizer.state().end()) continue;
        auto& state = static_cast<State&>(*found->second);
        step = 0;
        if constexpr (requires { state.step(); }) step = state.step();
        const std::vector<at::Tensor*> tensors = tensors_in(state);
        for (std::size_t field = 0; field < tensors.size(); ++field) {
          if (!tensors[field]->defined()) continue;
          fields.emplace_back(field_name(steps.size() - 1, field), *tensors[field]);
          if (replicas.contains(parameter.unsafeGetTensorImpl()))
            replicas.insert(tensors[field]->unsafeGetTensorImpl());
        }
      }
    }
    fields[0] = {"", encode_json(nlohmann::json::array({outline(optimizer), std::move(options), std::move(steps)}))};
    return fields;
  }

  bool load(optim::Optimizer& optimizer, const NamedTensors& fields) const {
    const nlohmann::json saved = decode_json(fields.at(0).second);
    if (saved.at(0) != outline(optimizer)) return false;
    const std::map<std::string, at::Tensor> by_name(fields.begin(), fields.end());
    optimizer.state().clear();
    std::size_t groups = 0, parameters = 0;
    for (auto& group : optimizer.param_groups()) {
      const nlohmann::json& options = saved.at(1).at(groups++);
      std::size_t option = 0;
      std::apply([&](auto&... each) { (options.at(option++).get_to(each), ...); },
                 tie_fields(static_cast<Options&>(group.options())));
      for (const at::Tensor& parameter : group.params()) {
        const nlohmann::json& step = saved.at(2).at(parameters++);
        if (step.is_null()) continue;
        auto state = std::make_unique<State>();
        if constexpr (requires { state->step(); }) state->step(step.get<std::int64_t>());
        const std::vector<at::Tensor*> tensors = tensors_in(*state);
        for (std::size_t field = 0; field < tensors.size(); ++field) {
          if (const auto found = by_name.find(field_name(parameters - 1, field)); found != by_name.end())
            *tensors[field] = found->second.to(parameter.device(), /*non_blocking=*/false, /*copy=*/true);
        }
        optimizer.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
      }
    }
    return true;
  }
};

// Calls `use` with the optimizer's kind, if it has one.
template <class Use>
void with_kind(optim::Optimizer& optimizer, const Use& use) {
  const auto attempt = [&](const auto& kind) { return kind.fits(optimizer) && (use(kind), true); };
  std::ignore = attempt(Kind<optim::SGDOptions, optim::SGDParamState>{"SGD"}) ||
                attempt(Kind<optim::AdamOptions, optim::AdamParamState>{"Adam"}) ||
                attempt(Kind<optim::AdamWOptions, optim::AdamWParamState>{"AdamW"}) ||
                attempt(Kind<optim::AdagradOptions, optim::AdagradParamState>{"Adagrad"}) ||
                attempt(Kind<optim::RMSpropOptions, optim::RMSpropParamState>{"RMSprop"});
}

}  // namespace

std::optional<NamedTensors> fields_of(optim::Optimizer& optimizer, std::unordered_set<const void*>& replicas) {
  std::optional<NamedTensors> fields;
  with_kind(optimizer, [&](const auto& kind) { fields = kind.save(optimizer, replicas); });
  return fields;
}

void load_fields(optim::Optimizer& optimizer, const NamedTensors& fields) {
  bool is_loaded = false;
  with_kind(optimizer, [&](const auto& kind) { is_loaded = kind.load(optimizer, fields); });
  if (!is_loaded) throw CheckpointError("it is of another kind of optimizer, or of other parameters");
}

}  // namespace idist::detail
