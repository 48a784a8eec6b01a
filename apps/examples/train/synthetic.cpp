#include <random>

#include "apps/examples/train/images.hpp"

namespace train {
namespace {

constexpr Shape image_shape{1, 28, 28};
constexpr unsigned pattern_levels = 32;
// A pattern is made of squares, which a convolution can see.
constexpr int square = 4;

// The standard fixes the engine's numbers, but not those of its distributions.
Images draw(std::size_t count, const std::vector<std::uint8_t>& patterns, std::mt19937& random) {
  Images images{image_shape};
  for (std::size_t image = 0; image < count; ++image) {
    const std::size_t label = images.labels.emplace_back(random() % class_count);
    for (std::size_t pixel = 0; pixel < image_shape.size(); ++pixel) {
      images.pixels.push_back(patterns[(label * image_shape.size()) + pixel] + (random() % (256 - pattern_levels)));
    }
  }
  return images;
}

}  // namespace

Splits make_synthetic() {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every rank must make the same images
  std::vector<std::uint8_t> patterns;
  for (int y = 0; y < class_count * image_shape.height; ++y) {
    for (int x = 0; x < image_shape.width; ++x) {
      const std::size_t corner = ((y - (y % square)) * image_shape.width) + x - (x % square);
      patterns.push_back(corner < patterns.size() ? patterns[corner] : random() % pattern_levels);
    }
  }
  return {draw(8192, patterns, random), draw(1000, patterns, random)};
}

}  // namespace train
