// Writes on a thread of its own, so that a slow, full or closed destination never stalls the caller.
// O_NONBLOCK would not do: it leaks to the shell that shares our stdout, and files block in spite of it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "runtime/base/descriptor.hpp"

namespace idistrun::output {

// Callers stop producing at the first size, or at the second while workers are ending. Only the last words of those
// that have exited can go on to the limit. The launcher's own messages have room beyond it.
inline constexpr std::size_t queue_pause_size = std::size_t{1} << 20;
inline constexpr std::size_t ending_pause_size = std::size_t{32} << 20;
inline constexpr std::size_t queue_limit = std::size_t{64} << 20;
inline constexpr std::size_t message_queue_limit = queue_limit + (std::size_t{16} << 20);

// Used by the writer's thread only, apart from its name.
class Destination {
 public:
  enum class Mode { append, replace };

  // A descriptor that stays open afterwards.
  Destination(int descriptor, std::string name) : name_(std::move(name)), descriptor_(descriptor) {}
  // A file, which the first write creates, even an empty one.
  explicit Destination(std::string path, Mode mode = Mode::append) : name_(std::move(path)), mode_(mode) {}

  const std::string& name() const { return name_; }

  // Writes at least one of the bytes, if there are any, and removes what it wrote. Returns an errno value, or 0.
  // With no bytes, it learns of an error that a file server has held back until the file is closed.
  int write_some(std::string_view& bytes);

 private:
  std::string name_;
  int descriptor_ = -1;
  Mode mode_ = Mode::append;
  idist::Descriptor file_;  // holds `descriptor_`, if that was opened here
  bool torn_ = false;       // an error cut a line short
  bool mid_line_ = false;
};

// Once written to, it must live until the process exits, since its thread may be stuck in a write for good.
class Writer {
 public:
  // Called on either thread.
  struct Handlers {
    std::function<void()> emptied;  // after is_full or is_empty has told the caller to wait
    std::function<void(const std::string& name, int error)> failed;  // once; what cannot be written is dropped
  };

  // Throws std::system_error if the thread cannot start.
  explicit Writer(Handlers handlers) : handlers_(std::move(handlers)), thread_(&Writer::run, this) {}
  ~Writer();

  void write(const std::shared_ptr<Destination>& destination, std::string_view bytes, std::size_t limit = queue_limit);

  bool is_full(std::size_t pause_size);
  bool is_empty();
  std::uint64_t bytes_written();

 private:
  struct Piece {
    std::shared_ptr<Destination> destination;
    std::string bytes;
  };

  void run();
  void report(const Destination& destination, int error);

  Handlers handlers_;
  std::atomic<bool> reported_ = false;
  std::mutex mutex_;
  std::condition_variable work_;
  std::deque<Piece> queue_;
  std::size_t queued_bytes_ = 0;  // with the piece that is being written
  std::uint64_t written_ = 0;
  bool busy_ = false;
  bool awaited_ = false;
  bool is_ending_ = false;
  std::thread thread_;  // last, since it uses the others at once
};

}  // namespace idistrun::output
