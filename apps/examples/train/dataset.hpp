// Turns stored images into normalised, and possibly augmented, batches.
#pragma once

#include <torch/data/datasets/base.h>

#include <array>
#include <idist/training/random.hpp>
#include <memory>
#include <utility>

#include "apps/examples/train/images.hpp"

namespace train {

class ImageDataset : public torch::data::datasets::BatchDataset<ImageDataset, torch::data::Example<>> {
 public:
  // Images that are smaller than `shape` get a black border, and grey ones fill every channel.
  // Augmenting pads by 4 black pixels, crops at random to the same size, and mirrors half of the images.
  ImageDataset(Images images, Shape shape, bool augment)
      : images_(std::make_shared<const Images>(std::move(images))), shape_(shape), augment_(augment) {}

  std::optional<std::size_t> size() const override { return images_->labels.size(); }

  torch::data::Example<> get_batch(c10::ArrayRef<std::size_t> indices) override {
    const auto count = static_cast<std::int64_t>(indices.size());
    const torch::Tensor data = torch::empty({count, shape_.channels, shape_.height, shape_.width}, torch::kFloat);
    const torch::Tensor target = torch::empty({count}, torch::kLong);
    const torch::Tensor draws =
        augment_ ? torch::randint(2 * shifts * shifts, {count}, idist::batch_generator(), torch::kInt)
                 : torch::Tensor();
    for (std::size_t row = 0; row < indices.size(); ++row) {
      const View view = augment_ ? view_for(draws.const_data_ptr<int>()[row]) : View();
      paint(indices[row], view, data.mutable_data_ptr<float>() + (row * shape_.size()));
      target.mutable_data_ptr<std::int64_t>()[row] = images_->labels[indices[row]];
    }
    return {data, target};
  }

 private:
  static constexpr int padding = 4;
  static constexpr std::int64_t shifts = (2 * padding) + 1;
  static constexpr std::array<float, 3> mean{0.485F, 0.456F, 0.406F};
  static constexpr std::array<float, 3> deviation{0.229F, 0.224F, 0.225F};

  struct View {
    int down = 0;
    int right = 0;
    bool mirrored = false;
  };

  static View view_for(int draw) {
    return {static_cast<int>(draw % shifts) - padding, static_cast<int>(draw / shifts % shifts) - padding,
            draw >= shifts * shifts};
  }

  void paint(std::size_t index, View view, float* out) const {
    const Shape& stored = images_->shape;
    const int top = ((shape_.height - stored.height) / 2) + view.down;
    const int left = ((shape_.width - stored.width) / 2) + view.right;
    const std::uint8_t* image = images_->pixels.data() + (index * stored.size());
    for (int channel = 0; channel < shape_.channels; ++channel) {
      for (int y = -top; y < shape_.height - top; ++y) {
        for (int column = 0; column < shape_.width; ++column) {
          const int x = (view.mirrored ? shape_.width - 1 - column : column) - left;
          const bool inside = y >= 0 && y < stored.height && x >= 0 && x < stored.width;
          const int pixel =
              inside ? image[((((channel % stored.channels) * stored.height) + y) * stored.width) + x] : 0;
          *out++ = ((static_cast<float>(pixel) / 255) - mean[channel]) / deviation[channel];
        }
      }
    }
  }

  // Shared, since each loader thread copies the dataset.
  std::shared_ptr<const Images> images_;
  Shape shape_;
  bool augment_;
};

}  // namespace train
