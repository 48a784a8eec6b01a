// PMI-1, through which MPICH's processes find each other: lines of NAME=VALUE words, each with one line as its answer.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace idistrun::services {

inline constexpr std::size_t pmi_key_limit = 256;
inline constexpr std::size_t pmi_value_limit = 1024;  // MPICH splits what is longer
inline constexpr std::size_t pmi_line_limit = 8192;

struct PmiWorld {
  std::vector<int> node_sizes;  // the workers of each node
  std::string name;             // MPICH names its shared memory after it, so no two worlds may have the same
};

struct PmiRequest {
  enum class Kind { other, greeting, init, put, get, barrier, finalize, abort, junk };

  Kind kind = Kind::other;
  std::string key;
  std::string value;
  std::string reply;  // unless it has to wait for the store
  int rank = -1;      // that a greeting names
  int code = 0;       // an abort's exit code
};

// Never 0.
int abort_exit_code(int asked_for);

PmiRequest read_pmi(std::string_view line, const PmiWorld& world);

// The files that MPICH 5 leaves on a node unless its ranks reach MPI_Finalize.
std::vector<std::string> mpich_segments(std::string_view world_name, int node_rank);

// A process that has connected to the port in PMI_PORT greets with its PMI_ID, and learns its rank from this.
std::string pmi_greeting_reply(int rank, const PmiWorld& world);

// `value` is null if the key was never put.
std::string pmi_get_reply(const std::string* value);
inline constexpr std::string_view pmi_barrier_reply = "cmd=barrier_out rc=0\n";

}  // namespace idistrun::services
