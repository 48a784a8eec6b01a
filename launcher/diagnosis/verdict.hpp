// Picks the one root cause of a generation's end, and words it. It goes by the kind of evidence and not by clocks,
// since a culprit can close its sockets and still exit after its victims.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/diagnosis/evidence.hpp"

namespace idistrun::diagnosis {

struct LostNode {
  std::string host;
  int node_rank = 0;
  int first_rank = 0;
  int workers = 0;
  std::string how;
};

struct Interruption {
  std::string host;
  int signal = 0;
  bool time_limit = false;
};

struct Case {
  std::vector<Evidence> nodes;  // among equal suspects, the earliest here is blamed
  std::vector<LostNode> lost;
  std::optional<Interruption> interruption;
  int restarts = 0;
};

struct Verdict {
  int exit_code = 0;
  std::string text;  // empty after a success
  std::optional<std::string> restart_reason;
  std::string host;
  std::optional<Finding> culprit;
};

Verdict decide(const Case& facts);

}  // namespace idistrun::diagnosis
