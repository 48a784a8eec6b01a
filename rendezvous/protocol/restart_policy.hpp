// Whether a failed generation is followed by another, and how soon.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "rendezvous/protocol/basics.hpp"

namespace idistrun::membership {

struct RestartPolicy {
  Duration longest_pause{};
  int same_failure_limit = 0;  // 0 for none
  std::set<int> fatal_codes;
};

struct Failure {
  int code = 0;
  std::string likeness;  // equal for failures that count as the same
  std::optional<std::int64_t> step;

  bool operator==(const Failure&) const = default;
};

// The failures that a job has had in a row.
struct FailureStreak {
  Failure last;
  int alike = 0;  // like `last`, and at its step
  int quick = 0;  // of generations that were short, and got no further than the one before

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
