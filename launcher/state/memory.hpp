// The memory in which parts are kept. It has no name, so no other user can open it and nothing can leave it behind.
// The agent never maps it, so that the kernel does not take the agent for the process that uses most.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "runtime/base/descriptor.hpp"

namespace idistrun::state {

class Buffer {
 public:
  Buffer();
  // A file of an earlier run, with the checksum that it must turn out to have.
  Buffer(std::string path, std::uint32_t checksum);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  std::int64_t id() const { return id_; }
  std::int64_t capacity() const { return capacity_; }
  const std::string& path() const { return path_; }
  // Both throw std::runtime_error, with the remedy.
  int descriptor();
  void reserve(std::int64_t size);

  std::optional<std::uint32_t> unchecked;

 private:
  std::int64_t id_;
  std::int64_t capacity_ = 0;
  std::string path_;
  idist::Descriptor descriptor_;
};

struct Part {
  std::shared_ptr<Buffer> buffer;
  std::int64_t size = 0;
};

// Reads the next megabyte or less. Throws std::runtime_error.
void read_piece(const Part& part, std::int64_t offset, std::string& piece);
inline constexpr std::int64_t piece_size = std::int64_t{1} << 20;

}  // namespace idistrun::state
