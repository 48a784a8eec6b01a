// Decides whether a job hangs, and words that. It does when ranks have waited for a time, and the ranks at the end of
// their chain of waits have made no call and sent no heartbeat for as long, or when the chain is a circle.
// It also does when all ranks have rested for that time.
#pragma once

#include <optional>
#include <vector>

#include "launcher/diagnosis/finding.hpp"
#include "launcher/diagnosis/rank_state.hpp"
#include "rendezvous/protocol/reason.hpp"

namespace idistrun::diagnosis {

struct Hang {
  membership::Reason report;
  std::vector<int> suspects;  // whose stacks it would show
  int waiter = 0;             // a rank that waits, and so is still there
  double seconds = 0;         // that it has lasted

  // What --hang-timeout would blame. Nothing if the job is held up only by a slow reader, or by a silent node, for
  // which there is --node-timeout.
  std::optional<Finding> failure;
};

std::optional<Hang> find_hang(const Snapshot& job, double seconds);

// A wait that can never end, since all ranks that it lacks have finished. It has only `waiter` and `failure`.
std::optional<Hang> find_desertion(const Snapshot& job, double seconds);

}  // namespace idistrun::diagnosis
