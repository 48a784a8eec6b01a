// Looks at our stdin without taking from it, so that what nobody reads is left for the next command.
// It never waits for a writer, and yet leaves stdin blocking, since the shell shares that.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <optional>
#include <string>

#include "launcher/process/descriptor.hpp"

namespace idistrun::input {

class InputPeek {
 public:
  // Throws std::system_error.
  InputPeek();

  // The next bytes, up to `limit`. Empty at the end of the input, and nothing if there are none yet.
  std::optional<std::string> look(std::size_t limit);
  // At most as many as the last look gave.
  void take(std::size_t size);

  // Turns readable when a look may give more. The caller may make it non-blocking.
  process::Descriptor open_epoll() const;
  // Whether stdin is a terminal whose input is another job's for now. No descriptor shows when that changes.
  static bool is_lent();

 private:
  // A terminal or another device cannot be looked at. It is read, a line at a time, and that is kept until it is taken.
  enum class Kind { file, pipe, socket, device };

  ssize_t copy_to(std::string& buffer);

  Kind kind_ = Kind::device;
  process::Pipe copy_;
  process::Descriptor null_;
  process::Descriptor device_;
  std::string kept_;
};

}  // namespace idistrun::input
