#include "runtime/backends/cpu/shm/memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>
#include <cstdint>
#include <system_error>

namespace idist::detail::shm {
namespace {

constexpr std::size_t huge_page_bytes = 2 << 20;

}  // namespace

void throw_errno(const char* action) { throw std::system_error(errno, std::generic_category(), action); }

Descriptor make_memory_file(const char* label) {
  Descriptor file(::memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) throw_errno("memfd_create");
  return file;
}

void grow(const Descriptor& file, std::size_t bytes) {
  // Beyond this limit the kernel would end the process with SIGXFSZ.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    errno = EFBIG;
    throw_errno("shared memory counts against ulimit -f");
  }
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) throw_errno("ftruncate");
}

void Unmap::operator()(std::byte* address) const { ::munmap(address, bytes); }

Mapping map(const Descriptor& file, std::size_t offset, std::size_t bytes) {
  bytes = round_up(bytes, ::getpagesize());
  // Huge pages need the address to be aligned as the offset is.
  const std::size_t slack = bytes < huge_page_bytes ? 0 : huge_page_bytes;
  void* room = ::mmap(nullptr, bytes + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) throw_errno("mmap");
  const std::size_t before = slack == 0 ? 0 : (offset - reinterpret_cast<std::uintptr_t>(room)) % slack;
  Mapping mapping(static_cast<std::byte*>(room) + before, Unmap{bytes});
  if (before > 0) ::munmap(room, before);
  if (slack > before) ::munmap(mapping.get() + bytes, slack - before);
  if (::mmap(mapping.get(), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(),
             static_cast<off_t>(offset)) == MAP_FAILED) {
    throw_errno("mmap");
  }
  return mapping;
}

void make_private(const Mapping& mapping, const Descriptor& file, std::size_t offset) {
  // Populating a private, writable mapping copies every page.
  constexpr int flags = MAP_PRIVATE | MAP_FIXED | MAP_POPULATE | MAP_NORESERVE;
  if (::mmap(mapping.get(), mapping.get_deleter().bytes, PROT_READ | PROT_WRITE, flags, file.get(),
             static_cast<off_t>(offset)) == MAP_FAILED) {
    throw_errno("mmap");
  }
}

void use_huge_pages(const Mapping& fresh) {
  // MADV_COLLAPSE, of Linux 6.1. It works where shared memory gets no huge pages by itself, as is usual.
  constexpr int collapse = 25;
  const auto start = reinterpret_cast<std::uintptr_t>(fresh.get());
  for (std::size_t offset = round_up(start, huge_page_bytes) - start;
       offset + huge_page_bytes <= fresh.get_deleter().bytes; offset += huge_page_bytes) {
    fresh.get()[offset] = std::byte{0};  // It needs a page to start from.
    if (::madvise(fresh.get() + offset, huge_page_bytes, collapse) != 0) return;
  }
}

}  // namespace idist::detail::shm
