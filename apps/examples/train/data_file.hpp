// Finding and reading a data set's files.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace train {

struct DataFile {
  // Reads the first of `names` that `folder` holds, as it is or with ".gz". `hint` ends the error if there is none.
  DataFile(const std::filesystem::path& folder, const std::vector<std::string>& names, const std::string& hint);

  [[noreturn]] void reject(const std::string& problem) const;
  // Rejects a label that is no class. `number` counts from 0.
  void check_label(std::size_t number, std::uint8_t label) const;

  std::filesystem::path path;
  // Unpacked.
  std::vector<std::uint8_t> bytes;
};

}  // namespace train
