#include "runtime/training/weights/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <zlib.h>

#include <cstring>

#include "runtime/base/descriptor.hpp"

namespace idist::detail {

MappedFile::MappedFile(const std::filesystem::path& path) {
  const auto cannot_read = [&](const std::string& reason) {
    return CheckpointError("cannot read " + path.string() + ": " + reason);
  };
  std::error_code failure;
  size_ = std::filesystem::file_size(path, failure);
  if (failure) throw cannot_read(failure.message());
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) throw cannot_read(std::strerror(errno));
  if (size_ == 0) return;
  void* start = ::mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  if (start == MAP_FAILED)
    throw cannot_read(c10::str("its ", size_, " bytes cannot be mapped: ", std::strerror(errno)));
  start_.reset(static_cast<char*>(start), [size = size_](char* mapped) { ::munmap(mapped, size); });
}

c10::DataPtr MappedFile::share(std::string_view part) const {
  using Owner = std::shared_ptr<char>;
  return {const_cast<char*>(part.data()), new Owner(start_), [](void* owner) { delete static_cast<Owner*>(owner); },
          c10::kCPU};
}

void MappedFile::release() const { ::madvise(start_.get(), size_, MADV_DONTNEED); }

std::uint32_t MappedFile::crc32_of(std::string_view part) const {
  constexpr std::size_t piece_bytes = std::size_t{8} << 20;
  uLong crc = 0;
  for (std::size_t first = 0; first < part.size(); first += piece_bytes) {
    const std::string_view piece = part.substr(first, piece_bytes);
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(piece.data()), piece.size());
    release();
  }
  return crc;
}

}  // namespace idist::detail
