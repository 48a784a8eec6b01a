// A process's files under /proc. `pid` is a number, or "self". Results are empty if the process cannot be seen.
#pragma once

#include <fstream>
#include <sstream>
#include <string>

namespace idist::proc_files {

inline std::string text_of(const std::string& pid, const char* file) {
  std::ostringstream text;
  text << std::ifstream("/proc/" + pid + "/" + file).rdbuf();
  return text.str();
}

// Numbered as in proc(5). Counting starts after the name, field 2, which may hold blanks and brackets.
inline std::string stat_field(const std::string& pid, int number) {
  const std::string stat = text_of(pid, "stat");
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  std::string field;
  for (int next = 3; next <= number; ++next) fields >> field;
  return field;
}

inline std::string parent_of(const std::string& pid) { return stat_field(pid, 4); }

}  // namespace idist::proc_files
