// Finds out, from /proc and the terminal, how SLURM started this process.
#pragma once

#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "runtime/base/slurm.hpp"

namespace idist::slurm {
namespace detail {

inline std::string proc_text(const std::string& pid, const char* file) {
  std::ostringstream text;
  text << std::ifstream("/proc/" + pid + "/" + file).rdbuf();
  return text.str();
}

// Empty if the process cannot be seen.
inline std::string parent_of(const std::string& pid) {
  const std::string stat = proc_text(pid, "stat");
  std::string state, parent;
  std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
  return parent;
}

// Each step has a daemon on each node, whose title is such as "slurmstepd: [4711.0]".
inline std::string nearest_step() {
  constexpr std::string_view lead = "slurmstepd: [";
  for (std::string pid = parent_of("self"); !pid.empty(); pid = parent_of(pid)) {
    const std::string title = proc_text(pid, "cmdline");
    if (title.starts_with(lead))
      return title.substr(lead.size(), title.find_first_of("]+ ", lead.size()) - lead.size());
  }
  return "";
}

}  // namespace detail

inline Lineage read_lineage(const Variables& variables) {
  if (!variables("SLURM_STEP_NODELIST") && !variables("SLURM_STEP_NUM_TASKS")) return {};
  return {.step = detail::nearest_step(), .has_terminal = std::ifstream("/dev/tty").is_open()};
}

}  // namespace idist::slurm
