// Reads the message with which JAX aborts every rank, once one is missing or a barrier of its own has timed out.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace idistrun::diagnosis {

// The rank that was out of step when the barrier at JAX's exit timed out.
struct StrayRank {
  int rank = 0;
  bool was_early = false;
};

struct JaxAbort {
  std::vector<std::string> lines;  // the reason, without JAX's own stack
  bool timed_out = false;
  std::optional<StrayRank> stray;
};

std::optional<JaxAbort> read_jax_abort(std::span<const std::string> lines);

}  // namespace idistrun::diagnosis
