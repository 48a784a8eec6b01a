// A file of CIFAR-10's binary version is a row of records: a label byte, then the red, green and blue planes.
#include <algorithm>
#include <string>

#include "apps/examples/train/data_file.hpp"
#include "apps/examples/train/images.hpp"

namespace train {
namespace {

constexpr Shape shape{3, 32, 32};
constexpr std::size_t record_bytes = 1 + (3 * 32 * 32);
constexpr std::size_t published_bytes = 10'000 * record_bytes;

void append(const DataFile& file, Images& images) {
  if (file.bytes.empty() || file.bytes.size() % record_bytes != 0) {
    file.reject("is short or corrupt: its " + std::to_string(file.bytes.size()) +
                " bytes are no whole number of records of 3073 bytes; fetch it again");
  }
  for (std::size_t number = 0; number < file.bytes.size() / record_bytes; ++number) {
    const std::uint8_t* record = file.bytes.data() + (number * record_bytes);
    file.check_label(number, record[0]);
    images.labels.push_back(record[0]);
    images.pixels.insert(images.pixels.end(), record + 1, record + record_bytes);
  }
}

}  // namespace

Splits read_cifar10(const std::filesystem::path& folder) {
  std::vector<DataFile> files;
  for (const std::string stem :
       {"data_batch_1", "data_batch_2", "data_batch_3", "data_batch_4", "data_batch_5", "test_batch"}) {
    files.emplace_back(folder, std::vector{stem + ".bin", "cifar-10-batches-bin/" + stem + ".bin"},
                       "--data must be the folder with CIFAR-10's binary version, from cifar-10-binary.tar.gz");
  }
  // The format has no count, so only the other files can show that one was cut between two records.
  const bool published =
      std::ranges::any_of(files, [](const DataFile& file) { return file.bytes.size() == published_bytes; });

  Splits splits{{shape}, {shape}};
  for (const DataFile& file : files) {
    append(file, &file == &files.back() ? splits.test : splits.train);
    if (published && file.bytes.size() < published_bytes) {
      file.reject("is short: it has " + std::to_string(file.bytes.size() / record_bytes) +
                  " of 10000 images; fetch it again");
    }
  }
  return splits;
}

}  // namespace train
