// LibTorch's optimizers that update each element by itself, and whose state is tensors in the shape of a parameter.
// That state can be sharded, and saved from where it lies. LibTorch's own serialisation copies each tensor twice.
#pragma once

#include <torch/optim/optimizer.h>

#include <nlohmann/json_fwd.hpp>

namespace idist::detail {

struct OptimizerKind {
  const char* name;
  nlohmann::json (*get_options)(torch::optim::OptimizerOptions&);
  void (*set_options)(torch::optim::OptimizerOptions&, const nlohmann::json&);
  std::unique_ptr<torch::optim::OptimizerParamState> (*make_state)(std::int64_t step);
  std::int64_t (*step_of)(torch::optim::OptimizerParamState&);
  // Some are undefined under some options.
  std::vector<at::Tensor*> (*tensors_in)(torch::optim::OptimizerParamState&);
};

// Null unless it is exactly SGD, Adam, AdamW, Adagrad or RMSprop, or auto_optim's result for one of them.
const OptimizerKind* kind_of(const torch::optim::Optimizer& optimizer);
// Of its class, or of the class that auto_optim was given.
std::string type_name_of(const torch::optim::Optimizer& optimizer);

}  // namespace idist::detail
