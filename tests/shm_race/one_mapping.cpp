// Stands in for the backend's memory.cpp. ThreadSanitizer knows memory by its address, so here each file is mapped
// once, for good, and map() returns a part of that mapping.
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <mutex>
#include <system_error>

#include "runtime/backends/cpu/shm/memory.hpp"

namespace idist::detail::shm {

void throw_errno(const char* action) { throw std::system_error(errno, std::generic_category(), action); }

Descriptor make_memory_file(const char* label) { return Descriptor(::memfd_create(label, MFD_CLOEXEC)); }

void grow(const Descriptor& file, std::size_t bytes) {
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) throw_errno("ftruncate");
}

Mapping map(const Descriptor& file, std::size_t offset, std::size_t bytes) {
  constexpr std::size_t largest_file_bytes = 64 << 20;
  static std::mutex mutex;
  static std::map<ino_t, void*> mappings;
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) throw_errno("fstat");
  const std::lock_guard lock(mutex);
  void*& whole = mappings[status.st_ino];
  if (!whole) whole = ::mmap(nullptr, largest_file_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (whole == MAP_FAILED) throw_errno("mmap");
  return {static_cast<std::byte*>(whole) + offset, Unmap{bytes}};
}

void Unmap::operator()(std::byte* /*address*/) const {}
void make_private(const Mapping& /*mapping*/, const Descriptor& /*file*/, std::size_t /*offset*/) {}
void use_huge_pages(const Mapping& /*fresh*/) {}

}  // namespace idist::detail::shm
