#include <random>

#include "apps/train/images.hpp"

namespace train {
namespace {

constexpr Shape shape{1, 28, 28};
constexpr unsigned pattern_levels = 40;

// The standard fixes the engine's numbers, but not those of its distributions.
Images draw(std::size_t count, const std::vector<std::uint8_t>& patterns, std::mt19937& random) {
  Images images{shape};
  for (std::size_t image = 0; image < count; ++image) {
    const std::size_t label = images.labels.emplace_back(random() % class_count);
    for (std::size_t pixel = 0; pixel < shape.size(); ++pixel) {
      images.pixels.push_back(patterns[(label * shape.size()) + pixel] + (random() % (256 - pattern_levels)));
    }
  }
  return images;
}

}  // namespace

Splits make_synthetic() {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): every rank must make the same images
  std::vector<std::uint8_t> patterns(class_count * shape.size());
  for (std::uint8_t& pixel : patterns) pixel = random() % pattern_levels;
  return {draw(8192, patterns, random), draw(1000, patterns, random)};
}

}  // namespace train
