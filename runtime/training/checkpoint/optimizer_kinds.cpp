#include "runtime/training/checkpoint/optimizer_kinds.hpp"

#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <idist/training/optimizer.hpp>
#include <nlohmann/json.hpp>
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

std::vector<at::Tensor*> state_tensors(optim::SGDParamState& s) { return {&s.momentum_buffer()}; }
std::vector<at::Tensor*> state_tensors(optim::AdamParamState& s) {
  return {&s.exp_avg(), &s.exp_avg_sq(), &s.max_exp_avg_sq()};
}
std::vector<at::Tensor*> state_tensors(optim::AdamWParamState& s) {
  return {&s.exp_avg(), &s.exp_avg_sq(), &s.max_exp_avg_sq()};
}
std::vector<at::Tensor*> state_tensors(optim::AdagradParamState& s) { return {&s.sum()}; }
std::vector<at::Tensor*> state_tensors(optim::RMSpropParamState& s) {
  return {&s.square_avg(), &s.momentum_buffer(), &s.grad_avg()};
}

template <class Options, class State>
OptimizerKind make_kind(const char* name) {
  return {name,
          [](optim::OptimizerOptions& options) {
            return std::apply([](auto&... each) { return nlohmann::json(std::tuple(each...)); },
                              tie_fields(static_cast<Options&>(options)));
          },
          [](optim::OptimizerOptions& options, const nlohmann::json& values) {
            std::size_t index = 0;
            std::apply([&](auto&... each) { (values.at(index++).get_to(each), ...); },
                       tie_fields(static_cast<Options&>(options)));
          },
          []([[maybe_unused]] std::int64_t step) -> std::unique_ptr<optim::OptimizerParamState> {
            auto state = std::make_unique<State>();
            if constexpr (requires { state->step(); }) state->step(step);
            return state;
          },
          []([[maybe_unused]] optim::OptimizerParamState& state) -> std::int64_t {
            if constexpr (requires(State& own) { own.step(); }) return static_cast<State&>(state).step();
            return 0;
          },
          [](optim::OptimizerParamState& state) { return state_tensors(static_cast<State&>(state)); }};
}

const std::type_info& type_of_base(const optim::Optimizer& optimizer) {
  const auto* core = dynamic_cast<const OptimizerCore*>(&optimizer);
  return core ? core->base_type() : typeid(optimizer);
}

}  // namespace

const OptimizerKind* kind_of(const optim::Optimizer& optimizer) {
  static const std::array<std::pair<const std::type_info*, OptimizerKind>, 5> kinds{{
      {&typeid(optim::SGD), make_kind<optim::SGDOptions, optim::SGDParamState>("SGD")},
      {&typeid(optim::Adam), make_kind<optim::AdamOptions, optim::AdamParamState>("Adam")},
      {&typeid(optim::AdamW), make_kind<optim::AdamWOptions, optim::AdamWParamState>("AdamW")},
      {&typeid(optim::Adagrad), make_kind<optim::AdagradOptions, optim::AdagradParamState>("Adagrad")},
      {&typeid(optim::RMSprop), make_kind<optim::RMSpropOptions, optim::RMSpropParamState>("RMSprop")},
  }};
  for (const auto& [type, kind] : kinds) {
    if (*type == type_of_base(optimizer)) return &kind;
  }
  return nullptr;
}

std::string type_name_of(const optim::Optimizer& optimizer) { return c10::demangle(type_of_base(optimizer).name()); }

}  // namespace idist::detail
