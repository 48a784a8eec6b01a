// A file's bytes in memory, which are read as they are used.
#pragma once

#include <c10/core/Allocator.h>

#include <filesystem>
#include <idist/training/checkpoint_error.hpp>
#include <memory>
#include <string_view>

namespace idist::detail {

// What a reader throws where the bytes contradict their format. For a file that is whole but of no use, it throws a
// plain CheckpointError.
class Damaged : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

class MappedFile {
 public:
  // Throws CheckpointError if it cannot be read.
  explicit MappedFile(const std::filesystem::path& path);

  std::string_view bytes() const { return {start_.get(), size_}; }
  // Keeps the file mapped. Writing to it changes only this process's copy.
  c10::DataPtr share(std::string_view part) const;
  // Takes what has been read out of this process's memory, and forgets what has been written.
  void release() const;
  // Of a part of bytes(), which it releases as it goes.
  std::uint32_t crc32_of(std::string_view part) const;

 private:
  std::shared_ptr<char> start_;
  std::size_t size_ = 0;
};

// Takes parts off the front of some bytes, and throws Damaged if too few are left.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes, std::uint64_t skipped = 0) : rest_(bytes) { take(skipped); }

  std::string_view rest() const { return rest_; }
  std::string_view take(std::uint64_t size) {
    if (size > rest_.size()) throw Damaged("it ends before its contents do");
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }
  // Unsigned, with the least significant byte first.
  std::uint64_t number(std::size_t size) {
    const std::string_view bytes = take(size);
    std::uint64_t value = 0;
    for (std::size_t left = size; left > 0; --left) value = value << 8 | static_cast<unsigned char>(bytes[left - 1]);
    return value;
  }

 private:
  std::string_view rest_;
};

}  // namespace idist::detail
