#include "runtime/training/weights/whole_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <idist/training/checkpoint_error.hpp>
#include <random>

#include "runtime/base/descriptor.hpp"

namespace idist::detail {
namespace {

namespace fs = std::filesystem;

// Keeps the first error instead of throwing it, because LibTorch's ZIP writer also writes from its destructor.
class PartialFile {
 public:
  explicit PartialFile(const fs::path& final_path)
      : path_(final_path.string() + "." + std::to_string(std::random_device()()) + std::string(partial_extension)),
        file_(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
    note(file_.get());
  }
  ~PartialFile() { ::unlink(path_.c_str()); }

  void write(std::string_view data) {
    while (error_ == 0 && !data.empty()) {
      const ssize_t written = ::write(file_.get(), data.data(), data.size());
      if (written < 0 && errno == EINTR) continue;
      if (note(written)) data.remove_prefix(written);
    }
  }

  // Returns an errno, or 0.
  int commit(const fs::path& final_path) {
    // Network file systems may report a full disk only at fsync or close.
    if (error_ == 0) note(::fsync(file_.get()));
    if (error_ == 0) note(::close(file_.release()));
    if (error_ == 0) note(::rename(path_.c_str(), final_path.c_str()));
    if (error_ == 0) file_ = Descriptor(::open(fs::absolute(final_path).parent_path().c_str(), O_RDONLY | O_CLOEXEC));
    // Some file systems cannot sync a directory, and say so with EINVAL.
    if (error_ == 0 && note(file_.get()) && ::fsync(file_.get()) < 0 && errno != EINVAL) error_ = errno;
    return error_;
  }

 private:
  bool note(ssize_t result) {
    if (result < 0) error_ = errno;
    return result >= 0;
  }

  fs::path path_;
  Descriptor file_;
  int error_ = 0;
};

}  // namespace

void make_folder_for(const fs::path& path) {
  std::error_code failure;
  if (path.has_parent_path()) fs::create_directories(path.parent_path(), failure);
  if (failure) throw CheckpointError("cannot create " + path.parent_path().string() + ": " + failure.message());
}

void write_whole(const fs::path& path, const std::function<void(const ByteSink&)>& fill) {
  PartialFile file(path);
  fill([&](std::string_view data) { file.write(data); });
  if (const int error = file.commit(path)) {
    throw CheckpointError("cannot write " + path.string() + ": " + std::strerror(error) +
                          "; earlier files are untouched");
  }
}

}  // namespace idist::detail
