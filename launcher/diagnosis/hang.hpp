// Decides whether a job hangs, and words that. It does when ranks have waited for a time, and the ranks at the end of
// their chain of waits have made no call and sent no heartbeat for as long, or when the chain is a circle.
// It also does when a rank that sends heartbeats has sent none for that time, or when all ranks have rested for it.
// Time in a debugger, or in a section with a timeout of its own, does not count.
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

// A section that has outlasted its timeout. It always has a `failure`.
std::optional<Hang> find_overrun(const Snapshot& job);
// A wait that can never end, since all ranks that it lacks have finished. It has only `waiter` and `failure`.
std::optional<Hang> find_desertion(const Snapshot& job, double seconds);

}  // namespace idistrun::diagnosis
