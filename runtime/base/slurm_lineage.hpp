// Finds out, from /proc and the terminal, how SLURM started this process.
#pragma once

#include <fstream>
#include <string>
#include <string_view>

#include "runtime/base/proc_files.hpp"
#include "runtime/base/slurm.hpp"

namespace idist::slurm {
namespace detail {

// Each step has a daemon on each node, whose title is such as "slurmstepd: [4711.0]".
inline std::string nearest_step() {
  constexpr std::string_view lead = "slurmstepd: [";
  for (std::string pid = proc_files::parent_of("self"); !pid.empty(); pid = proc_files::parent_of(pid)) {
    const std::string title = proc_files::text_of(pid, "cmdline");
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
