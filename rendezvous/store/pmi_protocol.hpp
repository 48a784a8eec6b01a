// PMI-1, through which MPICH's processes find each other: lines of NAME=VALUE words, each with one line as its answer.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace idistrun::store {

inline constexpr std::size_t pmi_key_limit = 256;
inline constexpr std::size_t pmi_value_limit = 1024;  // MPICH splits what is longer
inline constexpr std::size_t pmi_line_limit = 8192;

struct PmiRequest {
  enum class Kind { other, init, put, get, barrier, finalize, abort };

  Kind kind = Kind::other;
  std::string key;
  std::string value;
  std::string reply;  // unless it has to wait for the store
};

// `node_sizes` has the workers of each node. A line that makes no sense counts as an abort.
PmiRequest read_pmi(std::string_view line, const std::vector<int>& node_sizes);

// `value` is null if the key was never put.
std::string pmi_get_reply(const std::string* value);
inline constexpr std::string_view pmi_barrier_reply = "cmd=barrier_out rc=0\n";

}  // namespace idistrun::store
