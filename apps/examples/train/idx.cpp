// An IDX file of bytes starts with 0, 0, 8 and its number of axes. Their lengths follow, big-endian, then the data.
#include <algorithm>
#include <string>
#include <utility>

#include "apps/examples/train/data_file.hpp"
#include "apps/examples/train/images.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t smallest_side = 4;
constexpr std::size_t largest_side = 4096;

DataFile open_idx(const fs::path& folder, const std::string& stem, int axes) {
  const std::string kind = "idx" + std::to_string(axes) + "-ubyte";
  // Some archive tools unpack under the second name; torchvision keeps the files under the third.
  return {folder,
          {stem + "-" + kind, stem + "." + kind, "FashionMNIST/raw/" + stem + "-" + kind},
          "--data must be the folder with Fashion-MNIST's four files, which scripts/fetch-data finds or fetches"};
}

// Checks the header against the data, removes it, and returns the lengths.
std::vector<std::size_t> take_header(DataFile& file, std::uint8_t axes) {
  std::vector<std::uint8_t>& bytes = file.bytes;
  const std::vector<std::uint8_t> magic{0, 0, 8, axes};
  if (bytes.size() >= magic.size() && !std::equal(magic.begin(), magic.end(), bytes.begin())) {
    file.reject(std::string("is corrupt: it does not start like an IDX file of ") + (axes == 1 ? "labels" : "images"));
  }
  const std::ptrdiff_t header = std::ptrdiff_t{4} * (axes + 1);
  if (std::ssize(bytes) < header) file.reject("is short: it ends within its header; fetch it again");

  std::vector<std::size_t> lengths(axes);
  std::size_t expected = 1;
  for (std::size_t axis = 0; axis < axes; ++axis) {
    for (std::size_t byte = 0; byte < 4; ++byte) lengths[axis] = (lengths[axis] << 8) | bytes[(4 * (axis + 1)) + byte];
    if (axis > 0 && (lengths[axis] < smallest_side || lengths[axis] > largest_side)) {
      file.reject("is corrupt: its images have a side of " + std::to_string(lengths[axis]) + " pixels, not 4 to 4096");
    }
    expected *= lengths[axis];
  }
  bytes.erase(bytes.begin(), bytes.begin() + header);
  if (bytes.size() != expected) {
    file.reject(std::string(bytes.size() < expected ? "is short" : "is corrupt") + ": its header promises " +
                std::to_string(expected) + " bytes of data, and " + std::to_string(bytes.size()) +
                " follow; fetch it again");
  }
  if (expected == 0) file.reject("holds no images");
  return lengths;
}

Images read_split(const fs::path& folder, const std::string& split, const Images* like) {
  DataFile images = open_idx(folder, split + "-images", 3);
  DataFile labels = open_idx(folder, split + "-labels", 1);
  const std::vector<std::size_t> lengths = take_header(images, 3);
  if (take_header(labels, 1)[0] != lengths[0]) {
    labels.reject("has " + std::to_string(labels.bytes.size()) + " labels, but " + images.path.string() + " has " +
                  std::to_string(lengths[0]) + " images");
  }
  for (std::size_t number = 0; number < labels.bytes.size(); ++number) labels.check_label(number, labels.bytes[number]);
  const Shape shape{1, static_cast<int>(lengths[1]), static_cast<int>(lengths[2])};
  if (like != nullptr && shape != like->shape) images.reject("has images of another size than the training images");
  return {shape, std::move(images.bytes), std::move(labels.bytes)};
}

}  // namespace

Splits read_fashion_mnist(const fs::path& folder) {
  Splits splits;
  splits.train = read_split(folder, "train", nullptr);
  splits.test = read_split(folder, "t10k", &splits.train);
  return splits;
}

}  // namespace train
