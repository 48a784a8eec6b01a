// Memory that processes share without a name: a memfd, which lives until its last descriptor and mapping are gone.
// Everything here throws std::system_error.
#pragma once

#include <cstddef>
#include <memory>

#include "runtime/base/descriptor.hpp"

namespace idist::detail::shm {

// Sealed against shrinking, so that no process can pull pages from under another's mapping.
Descriptor make_memory_file(const char* label);
// Pages are taken as they are first touched.
void grow(const Descriptor& file, std::size_t bytes);

struct Unmap {
  std::size_t bytes = 0;
  void operator()(std::byte* address) const;
};
using Mapping = std::unique_ptr<std::byte, Unmap>;

// May reach beyond the end of the file.
Mapping map(const Descriptor& file, std::size_t offset, std::size_t bytes);
// Turns what map() gave for this file and offset into a private copy. No write of another thread gets lost.
void make_private(const Mapping& mapping, const Descriptor& file, std::size_t offset);
// As far as the kernel will. That takes their memory at once.
void use_huge_pages(const Mapping& fresh);

constexpr std::size_t round_up(std::size_t value, std::size_t unit) { return (value + unit - 1) / unit * unit; }

[[noreturn]] void throw_errno(const char* action);

}  // namespace idist::detail::shm
