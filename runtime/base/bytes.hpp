// A number as the bytes that it has in memory, and back. Boost.Endian puts them in another order.
#pragma once

#include <cstring>
#include <string>

namespace idist {

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

template <class Number>
Number value_at(const char* bytes) {
  Number number;
  std::memcpy(&number, bytes, sizeof number);
  return number;
}

}  // namespace idist
