// The data sets, held in memory as bytes. Readers throw std::runtime_error, naming the file and what is wrong with it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <vector>

namespace train {

inline constexpr int class_count = 10;

struct Shape {
  int channels;
  int height;
  int width;

  std::size_t size() const { return static_cast<std::size_t>(channels) * height * width; }
  bool operator==(const Shape&) const = default;
};

struct Images {
  Shape shape{};
  // By image, channel, row and column.
  std::vector<std::uint8_t> pixels;
  std::vector<std::uint8_t> labels;
};

struct Splits {
  Images train;
  Images test;
};

// The four IDX files of Fashion-MNIST, gzipped or not.
Splits read_fashion_mnist(const std::filesystem::path& folder);
// The six files of CIFAR-10's binary version.
Splits read_cifar10(const std::filesystem::path& folder);
// Noisy copies of ten patterns, the same on every machine.
Splits make_synthetic();

}  // namespace train
