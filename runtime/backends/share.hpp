// What one member gives another in a gather, a scatter or an all_to_all.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace idist::detail {

// Both members must agree on whether there is one. A share that is sent is only read.
using Share = std::optional<std::span<std::byte>>;

inline Share share_at(const void* data, std::size_t bytes) {
  return std::span(static_cast<std::byte*>(const_cast<void*>(data)), bytes);
}

}  // namespace idist::detail
