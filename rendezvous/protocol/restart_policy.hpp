// Whether a failed generation is followed by another, and how soon.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "rendezvous/protocol/basics.hpp"
#include "rendezvous/protocol/evidence.hpp"

namespace idistrun::membership {

struct RestartPolicy {
  Duration longest_pause{};
  int same_failure_limit = 0;  // 0 for none
  std::set<int> fatal_codes;
};

struct Failure {
  int code = 0;
  std::string likeness;  // equal for failures that count as the same
  std::optional<ToldStep> step;
  bool is_kill = false;  // by somebody else, and not for the lack of memory
};

// The failures that a job has had in a row.
struct FailureStreak {
  int code = 0;  // of the last one, as is `likeness`
  std::string likeness;
  std::optional<std::int64_t> reached;  // the step of the last one that had any
  int alike = 0;                        // like the last one, and at that step
  int quick = 0;                        // of generations that were short, and got no further than the one before

  bool operator==(const FailureStreak&) const = default;
};

struct RestartDecision {
  FailureStreak streak;
  std::string refusal;  // why no restart follows, if none does
  Duration pause{};
};

// For a generation that has `lasted` until its failure, in a job that has restarts left.
RestartDecision decide_restart(const RestartPolicy& policy, const FailureStreak& earlier, const Failure& failure,
                               Duration lasted);

}  // namespace idistrun::membership
