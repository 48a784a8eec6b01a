#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

// Each fuzzer defines this.
void try_input(std::string_view input);

inline void require(bool holds) {
  if (!holds) std::abort();
}

// NOLINTNEXTLINE(misc-definitions-in-headers): each fuzzer is one source file
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try_input({reinterpret_cast<const char*>(data), size});
  return 0;
}
