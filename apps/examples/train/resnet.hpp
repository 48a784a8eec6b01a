// ResNet-18 (He et al., 2015) with torchvision's layers, names and initialisation, so that weights move between them.
#pragma once

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>

#include <idist/training/sync_batch_norm.hpp>

namespace train::resnet {

namespace nn = torch::nn;

inline nn::Conv2d convolution(int in, int out, int kernel, int stride) {
  nn::Conv2d layer(nn::Conv2dOptions(in, out, kernel).stride(stride).padding(kernel / 2).bias(false));
  nn::init::kaiming_normal_(layer->weight, 0, torch::kFanOut, torch::kReLU);
  return layer;
}

struct Widths {
  int in;
  int out;
  int stride;
  bool sync_bn;
};

// Cloneable, with its layers made in reset(), so that one process can copy it to several GPUs.
class Block : public nn::Cloneable<Block> {
 public:
  explicit Block(Widths widths) : widths_(widths) { Block::reset(); }

  void reset() override {
    const auto [in, out, stride, sync_bn] = widths_;
    conv1_ = register_module("conv1", convolution(in, out, 3, stride));
    bn1_ = add_norm("bn1");
    conv2_ = register_module("conv2", convolution(out, out, 3, 1));
    bn2_ = add_norm("bn2");
    if (stride != 1)
      downsample_ =
          register_module("downsample", nn::Sequential(convolution(in, out, 1, stride), nn::BatchNorm2d(out)));
  }

  torch::Tensor forward(const torch::Tensor& input) {
    const torch::Tensor inner = bn2_.forward(conv2_(bn1_.forward(conv1_(input)).relu_()));
    return (inner + (downsample_.is_empty() ? input : downsample_->forward(input))).relu_();
  }

 private:
  // auto_model converts a BatchNorm that sits in a Sequential. One that is a member must be chosen here.
  nn::AnyModule add_norm(const std::string& name) {
    auto norm = widths_.sync_bn ? nn::AnyModule(idist::SyncBatchNorm(widths_.out))
                                : nn::AnyModule(nn::BatchNorm2d(widths_.out));
    register_module(name, norm.ptr());
    return norm;
  }

  Widths widths_;
  nn::Conv2d conv1_ = nullptr, conv2_ = nullptr;
  nn::AnyModule bn1_, bn2_;
  nn::Sequential downsample_ = nullptr;
};

// Two blocks. LibTorch cannot put one Sequential into another.
class Stage : public nn::Cloneable<Stage> {
 public:
  explicit Stage(Widths widths) : widths_(widths) { Stage::reset(); }

  void reset() override {
    first_ = register_module("0", std::make_shared<Block>(widths_));
    second_ = register_module("1", std::make_shared<Block>(Widths{widths_.out, widths_.out, 1, widths_.sync_bn}));
  }

  torch::Tensor forward(const torch::Tensor& input) { return second_->forward(first_->forward(input)); }

 private:
  Widths widths_;
  std::shared_ptr<Block> first_, second_;
};

inline nn::Sequential resnet18(int classes, bool sync_bn) {
  const auto stage = [&](int in, int out, int stride) {
    return std::make_shared<Stage>(Widths{in, out, stride, sync_bn});
  };
  return nn::Sequential({{"conv1", convolution(3, 64, 7, 2)},
                         {"bn1", nn::BatchNorm2d(64)},
                         {"relu", nn::ReLU()},
                         {"maxpool", nn::MaxPool2d(nn::MaxPool2dOptions(3).stride(2).padding(1))},
                         {"layer1", stage(64, 64, 1)},
                         {"layer2", stage(64, 128, 2)},
                         {"layer3", stage(128, 256, 2)},
                         {"layer4", stage(256, 512, 2)},
                         {"avgpool", nn::AdaptiveAvgPool2d(1)},
                         {"flatten", nn::Flatten()},
                         {"fc", nn::Linear(512, classes)}});
}

}  // namespace train::resnet
