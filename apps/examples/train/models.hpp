// The classifiers.
#pragma once

#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>

#include <algorithm>
#include <string>

#include "apps/examples/train/images.hpp"
#include "apps/examples/train/resnet.hpp"

namespace train {

namespace nn = torch::nn;

inline nn::Sequential mlp(Shape input) {
  return nn::Sequential(nn::Flatten(), nn::Linear(input.size(), 128), nn::ReLU(), nn::Dropout(0.1),
                        nn::Linear(128, class_count));
}

inline nn::Sequential cnn(Shape input) {
  nn::Sequential model;
  for (const int channels : {16, 32}) {
    model->push_back(nn::Conv2d(nn::Conv2dOptions(input.channels, channels, 3).padding(1).bias(false)));
    model->push_back(nn::BatchNorm2d(channels));
    model->push_back(nn::ReLU());
    model->push_back(nn::MaxPool2d(2));
    input = {channels, input.height / 2, input.width / 2};
  }
  model->extend(*mlp(input));
  return model;
}

// The shape in which the model takes images that are stored in `stored`.
inline Shape input_shape(const std::string& name, Shape stored) {
  return name == "resnet18" ? Shape{3, std::max(stored.height, 32), std::max(stored.width, 32)} : stored;
}

// `name` is mlp, cnn or resnet18. `sync_bn` is for the layers that auto_model cannot convert.
inline nn::Sequential make_model(const std::string& name, Shape input, bool sync_bn) {
  if (name == "mlp") return mlp(input);
  if (name == "cnn") return cnn(input);
  return resnet::resnet18(class_count, sync_bn);
}

}  // namespace train
