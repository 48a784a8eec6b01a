#include "launcher/output/writer.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace idistrun::output {
namespace {

constexpr std::size_t piece_size = std::size_t{64} << 10;
constexpr std::size_t least_write = 4096;

// So much that a write returns soon even if the reader is slow, which then shows as progress and not as a stall.
std::size_t room_in(int descriptor) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || S_ISREG(status.st_mode)) return piece_size;
  int unread = 0;
  if (!S_ISFIFO(status.st_mode) || ioctl(descriptor, FIONREAD, &unread) != 0) return least_write;
  return piece_size - std::min<std::size_t>(unread, piece_size - least_write);
}

ssize_t write_blocking(int descriptor, std::string_view bytes) {
  while (true) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written >= 0 || (errno != EAGAIN && errno != EINTR)) return written;
    pollfd entry{descriptor, POLLOUT, 0};
    poll(&entry, 1, -1);
  }
}

// NFS reports a full disk or quota at any close of the file, also that of a duplicate.
int held_back_error(int descriptor) {
  const int duplicate = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  return duplicate >= 0 && close(duplicate) != 0 && errno != EINTR ? errno : 0;
}

}  // namespace

int Destination::write_some(std::string_view& bytes) {
  const int flags = O_WRONLY | O_CREAT | O_CLOEXEC | (mode_ == Mode::append ? O_APPEND : O_TRUNC);
  if (descriptor_ < 0) file_ = idist::Descriptor(descriptor_ = open(name_.c_str(), flags, 0666));
  if (descriptor_ < 0) return errno;
  if (bytes.empty()) return held_back_error(descriptor_);
  if (torn_ && write_blocking(descriptor_, "\n") < 0) return errno;
  if (std::exchange(torn_, false)) mid_line_ = false;

  // Cutting at a line's end keeps lines whole where several nodes append to one file.
  std::string_view piece = bytes.substr(0, bytes.size() > least_write ? room_in(descriptor_) : least_write);
  if (const auto end = piece.rfind('\n'); piece.size() < bytes.size() && end != std::string_view::npos) {
    piece = piece.substr(0, end + 1);
  }
  const ssize_t written = write_blocking(descriptor_, piece);
  if (written <= 0) {
    torn_ = mid_line_;
    return written < 0 ? errno : EIO;
  }
  mid_line_ = piece[written - 1] != '\n';
  bytes.remove_prefix(written);
  return 0;
}

// For an owner whose constructor throws. Destroying a condition variable that a thread waits on never returns.
Writer::~Writer() {
  {
    const std::lock_guard lock(mutex_);
    is_ending_ = true;
  }
  work_.notify_one();
  thread_.join();
}

void Writer::write(const std::shared_ptr<Destination>& destination, std::string_view bytes, std::size_t limit) {
  std::unique_lock lock(mutex_);
  if (queued_bytes_ > limit) {
    lock.unlock();
    return report(*destination, ENOBUFS);
  }
  if (bytes.empty() || queue_.empty() || queue_.back().destination != destination ||
      queue_.back().bytes.size() + bytes.size() > piece_size) {
    queue_.push_back({destination, {}});
  }
  queue_.back().bytes += bytes;
  queued_bytes_ += bytes.size();
  busy_ = true;
  lock.unlock();
  work_.notify_one();
}

bool Writer::is_full(std::size_t pause_size) {
  const std::lock_guard lock(mutex_);
  const bool full = queued_bytes_ >= pause_size;
  awaited_ = awaited_ || full;
  return full;
}

bool Writer::is_empty() {
  const std::lock_guard lock(mutex_);
  awaited_ = awaited_ || busy_;
  return !busy_;
}

std::uint64_t Writer::bytes_written() {
  const std::lock_guard lock(mutex_);
  return written_;
}

void Writer::run() {
  std::unique_lock lock(mutex_);
  while (true) {
    work_.wait(lock, [this] { return !queue_.empty() || is_ending_; });
    if (is_ending_) return;
    Piece piece = std::move(queue_.front());
    queue_.pop_front();
    std::string_view rest = piece.bytes;
    do {
      lock.unlock();
      const std::size_t before = rest.size();
      if (const int error = piece.destination->write_some(rest)) {
        report(*piece.destination, error);
        rest = {};
      }
      if (rest.empty()) piece.destination.reset();  // closing a file can block too
      lock.lock();
      queued_bytes_ -= before - rest.size();
      written_ += before - rest.size();
    } while (!rest.empty());

    busy_ = !queue_.empty();
    if (!busy_ && std::exchange(awaited_, false)) handlers_.emptied();
  }
}

void Writer::report(const Destination& destination, int error) {
  if (!reported_.exchange(true)) handlers_.failed(destination.name(), error);
}

}  // namespace idistrun::output
