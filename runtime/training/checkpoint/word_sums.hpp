// A checksum that is as fast as memory can be read, which a CRC is not, and that costs nothing beside a copy.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace idist::detail {

// The result does not depend on where the bytes are cut, if each piece but the last is whole lines of 64 bytes.
class WordSums {
 public:
  void add(std::span<const char> bytes);
  // `to` starts a line. The copy goes past the caches, since nothing reads it soon.
  void add_and_copy(std::span<const char> bytes, char* to);
  std::uint64_t total() const;

 private:
  std::array<std::uint64_t, 8> sums_{};
};

}  // namespace idist::detail
