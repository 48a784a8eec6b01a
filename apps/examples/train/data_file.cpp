#include "apps/examples/train/data_file.hpp"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "apps/examples/train/images.hpp"

namespace train {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t largest_file_bytes = std::size_t{2} << 30;

fs::path find(const fs::path& folder, const std::vector<std::string>& names, const std::string& hint) {
  for (const std::string& name : names) {
    for (const char* suffix : {"", ".gz"}) {
      if (fs::is_regular_file(folder / (name + suffix))) return folder / (name + suffix);
    }
  }
  throw std::runtime_error((folder / names.front()).string() + " is missing, with or without .gz; " + hint);
}

}  // namespace

DataFile::DataFile(const fs::path& folder, const std::vector<std::string>& names, const std::string& hint)
    : path(find(folder, names, hint)) {
  // zlib passes a file that is not gzipped through as it is.
  const std::unique_ptr<gzFile_s, decltype(&gzclose)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) reject(std::string("cannot be opened: ") + std::strerror(errno));

  std::vector<std::uint8_t> chunk(std::size_t{1} << 18);
  // A stream that breaks off still yields data, and the next read may clear its error.
  int status = Z_OK;
  for (int got = 1; got > 0 && status == Z_OK;) {
    got = std::max(0, gzread(file.get(), chunk.data(), chunk.size()));
    gzerror(file.get(), &status);
    if (bytes.size() + got > largest_file_bytes) reject("is over 2 GiB, which is more than train keeps in memory");
    bytes.insert(bytes.end(), chunk.begin(), chunk.begin() + got);
  }
  if (status == Z_ERRNO) reject(std::string("cannot be read: ") + std::strerror(errno));
  if (status == Z_BUF_ERROR) reject("is short: its gzip stream breaks off; fetch it again");
  if (status != Z_OK) reject("is corrupt: its gzip stream is damaged; fetch it again");
}

void DataFile::reject(const std::string& problem) const { throw std::runtime_error(path.string() + " " + problem); }

void DataFile::check_label(std::size_t number, std::uint8_t label) const {
  if (label < class_count) return;
  reject("is corrupt: image " + std::to_string(number + 1) + " has the label " + std::to_string(label) +
         ", and the classes are 0 to " + std::to_string(class_count - 1));
}

}  // namespace train
