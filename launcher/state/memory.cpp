#include "launcher/state/memory.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <set>
#include <sstream>
#include <system_error>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::state {
namespace {

// What is left to the workers, whose own needs vary from step to step.
constexpr std::int64_t spared_bytes = std::int64_t{128} << 20;

std::int64_t last_buffer_id = 0;

// Never destroyed, since buffers outlive the start of an exit.
std::set<Buffer*>& buffers_in_memory() {
  static auto* const buffers = new std::set<Buffer*>;
  return *buffers;
}

std::optional<std::int64_t> number_after(const std::string& path, const std::string& label) {
  const std::string text = "\n" + process::peek_file(path);
  const std::size_t found = text.find("\n" + label);
  std::int64_t number = 0;
  if (found == std::string::npos || !(std::istringstream(text.substr(found + 1 + label.size())) >> number))
    return std::nullopt;
  return number;
}

// Beyond a cgroup's limit, memory is not refused: the kernel kills a process. Its cache of files can give way.
std::int64_t free_bytes() {
  std::int64_t free = number_after("/proc/meminfo", "MemAvailable:").value_or(INT64_MAX >> 10) << 10;
  std::istringstream lines(process::peek_file("/proc/self/cgroup"));
  for (std::string line; std::getline(lines, line);) {
    const bool is_v2 = line.starts_with("0::");
    if (!is_v2 && line.find(":memory:") == std::string::npos) continue;
    for (std::filesystem::path group = line.substr(line.find(":/") + 1);; group = group.parent_path()) {
      const std::string folder = (is_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory") + group.string() + "/memory.";
      const auto limit = number_after(folder + (is_v2 ? "max" : "limit_in_bytes"), "");
      std::int64_t used = number_after(folder + (is_v2 ? "current" : "usage_in_bytes"), "").value_or(0);
      for (const std::string cache : {"active_file ", "inactive_file "})
        used -= number_after(folder + "stat", is_v2 ? cache : "total_" + cache).value_or(0);
      if (limit) free = std::min(free, *limit - std::max<std::int64_t>(used, 0));
      if (!group.has_relative_path()) break;
    }
  }
  return free;
}

// Pages are taken only as they are written.
std::int64_t promised_bytes() {
  std::int64_t promised = 0;
  for (Buffer* buffer : buffers_in_memory()) {
    struct stat facts{};
    fstat(buffer->descriptor(), &facts);
    promised += std::max<std::int64_t>(buffer->capacity() - facts.st_blocks * 512, 0);
  }
  return promised;
}

[[noreturn]] void refuse_memory(std::int64_t size, const std::string& reason) {
  throw std::runtime_error(
      fmt::format("no memory for {} of state: {}; a node keeps two commits, so give the job more "
                  "memory, or commit less and save the rest to disk",
                  diagnosis::size_text(size), reason));
}

}  // namespace

Buffer::Buffer() : id_(++last_buffer_id), descriptor_(memfd_create("idistrun-state", MFD_CLOEXEC), "memfd_create") {
  fchmod(descriptor_.get(), S_IRUSR | S_IWUSR);
  buffers_in_memory().insert(this);
}

Buffer::Buffer(std::string path, std::uint32_t checksum)
    : unchecked(checksum), id_(++last_buffer_id), path_(std::move(path)) {}

Buffer::~Buffer() {
  if (path_.empty()) buffers_in_memory().erase(this);
}

int Buffer::descriptor() {
  if (descriptor_) return descriptor_.get();
  idist::Descriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK));
  if (!file) throw std::runtime_error("cannot read " + path_ + ": " + std::generic_category().message(errno));
  // A Python worker unpickles it.
  if (struct stat facts{}; fstat(file.get(), &facts) != 0 || facts.st_uid != geteuid())
    throw std::runtime_error(path_ + " belongs to another user; if you trust it, copy the folder");
  descriptor_ = std::move(file);
  return descriptor_.get();
}

void Buffer::reserve(std::int64_t size) {
  if (size <= capacity_) return;
  // With some room, since a state's size varies a little from commit to commit.
  const std::int64_t capacity = std::min(size, INT64_MAX / 2) + (std::int64_t{64} << 10);
  if (const std::int64_t free = free_bytes() - promised_bytes() - spared_bytes; capacity - capacity_ > free)
    refuse_memory(size, diagnosis::size_text(std::max<std::int64_t>(free, 0)) + " are free");
  if (ftruncate(descriptor_.get(), capacity) != 0)
    refuse_memory(size, errno == EFBIG ? "ulimit -f forbids it" : std::generic_category().message(errno));
  capacity_ = capacity;
}

void read_piece(const Part& part, std::int64_t offset, std::string& piece) {
  piece.resize(std::min(piece_size, part.size - offset));
  if (pread(part.buffer->descriptor(), piece.data(), piece.size(), offset) == std::ssize(piece)) return;
  throw std::runtime_error("cannot read all of " +
                           (part.buffer->path().empty() ? "a part of the state" : part.buffer->path()));
}

}  // namespace idistrun::state
