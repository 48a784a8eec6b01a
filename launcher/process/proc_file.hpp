// Reads /proc/PID. A process that has ended has empty files. For this folder's source files.
#pragma once

#include <sys/types.h>

#include <cstdlib>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "launcher/process/descriptor.hpp"

namespace idistrun::process {

inline std::string proc_file(pid_t pid, const char* name) {
  return peek_file("/proc/" + std::to_string(pid) + "/" + name);
}

inline std::vector<std::string> words_in(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

// While it does, its masks show the signals that it waits for as unblocked.
inline bool sits_in_sigwait(pid_t pid) { return proc_file(pid, "wchan").find("sigtimedwait") != std::string::npos; }

class ProcStat {
 public:
  // As proc(5) numbers them.
  enum Field {
    state = 3,
    parent,
    group,
    session,
    foreground_group = 8,
    user_time = 14,
    system_time,
    childrens_user_time,
    childrens_system_time,
    birth = 22,
    resident = 24,
    blocked = 32,
    ignored,
    caught,
  };

  explicit ProcStat(pid_t pid) {
    const std::string text = proc_file(pid, "stat");
    fields_ = words_in(text.substr(text.rfind(')') + 1));  // the name may hold anything
  }

  bool exists() const { return fields_.size() > caught - state; }
  char letter() const { return fields_[0][0]; }
  template <class Number>
  Number get(Field field) const {
    return static_cast<Number>(std::strtoull(fields_[field - state].c_str(), nullptr, 10));
  }

 private:
  std::vector<std::string> fields_;
};

}  // namespace idistrun::process
