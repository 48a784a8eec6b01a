// The helper: a process that loads libpmix, and is the PMIx server of one MPI program's ranks on one node.
//
// libpmix starts threads, and a process can hold only one release of it, so the agent never loads it. The helper has
// a socket to the agent as its descriptor 3, and exits when that closes.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace idistrun::pmix {

inline constexpr std::string_view helper_flag = "--serve-pmix";

struct Layout {
  std::string name_space;
  std::string folder;  // for all files of libpmix and Open MPI
  std::string hostname;
  int node_rank = 0;
  std::vector<int> node_sizes;

  int node_size() const { return node_sizes.at(node_rank); }
  int first_rank(int node) const;
};

// What follows the flag. Of `libraries`, the last has libpmix in it, and may need those before it.
std::vector<std::string> helper_arguments(const Layout& layout, const std::vector<std::string>& libraries);

// Throws std::runtime_error if libpmix cannot be started.
[[noreturn]] void run_helper(std::span<const std::string> arguments);

}  // namespace idistrun::pmix
