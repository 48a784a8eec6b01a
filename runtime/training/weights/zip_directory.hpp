// Where the records of a ZIP archive lie. LibTorch's reader neither shows their checksums nor checks them.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace idist::detail {

struct ZipDirectory {
  struct Record {
    std::string_view bytes;
    std::uint32_t crc;
    bool is_compressed;
  };

  // Throws Damaged unless it is a whole archive.
  explicit ZipDirectory(std::string_view archive);

  // Throws Damaged if there is no such record, and CheckpointError if it is compressed.
  std::string_view at(const std::string& name) const;

  // By their names within the one folder that torch.save makes.
  std::map<std::string, Record> records;
};

}  // namespace idist::detail
