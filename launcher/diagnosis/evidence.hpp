// What a node tells the coordinator about a generation: small, however many of its workers failed.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/diagnosis/finding.hpp"

namespace idistrun::diagnosis {

struct Evidence {
  std::string host;
  std::vector<Finding> suspects;  // the first of each cause
  std::vector<int> failed;        // ranks with a certain cause of their own
  std::vector<int> followed;      // all other ranks that did not succeed
  std::vector<int> killed;        // those of them that needed SIGKILL
  std::vector<int> paused;        // those of them that exited as one does to go on later
  std::vector<int> finished;      // ranks that succeeded without being told to stop

  // In the order in which the workers ended.
  void add(Finding finding);
};

std::string encode(const Evidence& evidence);

// Text that cannot be read becomes a finding that says so, and so can never pass for a success.
Evidence decode(std::string_view text);

}  // namespace idistrun::diagnosis
