// The timers that PyTorch's FileTimerClient sets and releases, each with one line of JSON.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace idistrun::diagnosis {

struct Timer {
  int pid = 0;
  std::string scope;
  double expiry = 0;  // in seconds since the epoch
  int signal = 0;
};

class Timers {
 public:
  static constexpr std::size_t line_limit = 4096;  // as the client's
  static constexpr std::size_t count_limit = 65536;

  // Any piece of the stream. Lines that are no request are skipped.
  void take(std::string_view bytes);

  // Earliest first.
  std::vector<Timer> remove_expired(double now);

 private:
  void take_line();

  std::string line_;
  std::map<std::pair<int, std::string>, Timer> timers_;
};

}  // namespace idistrun::diagnosis
