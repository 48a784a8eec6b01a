// The classifiers.
#pragma once

#include <torch/nn/modules/container/sequential.h>

#include <string>

#include "apps/examples/train/images.hpp"

namespace train {

// The shape in which the model takes images that are stored in `stored`.
Shape input_shape(const std::string& name, Shape stored);

// `name` is mlp, cnn or resnet18. `sync_bn` is for the layers that auto_model cannot convert.
torch::nn::Sequential make_model(const std::string& name, Shape input, bool sync_bn);

}  // namespace train
