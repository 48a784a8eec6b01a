// Who waits for whom.
#pragma once

#include <string>
#include <vector>

#include "launcher/diagnosis/rank_state.hpp"

namespace idistrun::diagnosis {

// The ranks that wait in one call.
struct CallGroup {
  Wait wait;
  std::vector<int> ranks;
  std::vector<int> awaited;  // empty if all who take part are in this very call
  bool needs_any = false;    // one of `awaited` would do
  double waited = 0;         // in seconds, by the rank that came last
};

// Such as "all_reduce #118 (float32[4096])".
std::string describe(const Wait& wait);

bool is_message(const Wait& wait);

// Whether the rank is known to be blocked in a call now.
bool is_waiting(const RankState& state);

// Of the ranks that have waited for `seconds`, the largest first. Among equals, a call that is made often comes first.
std::vector<CallGroup> find_call_groups(const Snapshot& job, double seconds);

// How a rank has kept the others waiting, in the collectives that all members still remember.
struct Lateness {
  int times = 0;
  double seconds = 0;
  double weight = 0;  // those seconds, with a cap on each delay that is over
};

// By rank.
std::vector<Lateness> measure_lateness(const Snapshot& job);

}  // namespace idistrun::diagnosis
