// CRC-32, as in ZIP, eight bytes at a time. Boost's takes one, and would need seconds for each gigabyte of a state that
// has to be on disk before a scheduler's grace time is over.
#pragma once

#include <array>
#include <boost/endian/conversion.hpp>
#include <cstdint>

namespace idistrun::state {

// The k-th table is for a byte that k others follow.
inline constexpr auto checksum_tables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t sum = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1) ^ (sum % 2 == 0 ? 0 : 0xedb88320);
      table[byte] = sum;
    }
  }
  return tables;
}();

class Checksum {
 public:
  void process_bytes(const char* data, std::size_t size) {
    const auto& tables = checksum_tables;
    const auto* bytes = reinterpret_cast<const unsigned char*>(data);
    for (; size >= 8; bytes += 8, size -= 8) {
      const std::uint64_t word = boost::endian::load_little_u64(bytes) ^ sum_;
      const auto term = [&](int index) { return tables[7 - index][(word >> (8 * index)) & 0xff]; };
      sum_ = term(0) ^ term(1) ^ term(2) ^ term(3) ^ term(4) ^ term(5) ^ term(6) ^ term(7);
    }
    for (; size > 0; --size) sum_ = (sum_ >> 8) ^ tables[0][(sum_ ^ *bytes++) & 0xff];
  }

  std::uint32_t checksum() const { return ~sum_; }

 private:
  std::uint32_t sum_ = ~std::uint32_t{0};
};

}  // namespace idistrun::state
