#include "rendezvous/protocol/restart_policy.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace idistrun::membership {
namespace {

// Longer than most scripts take to import PyTorch and fail.
constexpr Duration sound_generation{10000};
// Waiting cures no kill from outside. It only keeps a job whose workers are killed on sight from spinning.
constexpr Duration sound_generation_if_killed{250};
constexpr Duration first_pause{250};
constexpr int most_doublings = 30;
// A short outage also fails each generation alike, at the step of its checkpoint. It must not pass for a bug.
constexpr Duration pause_before_last_try{5000};

bool has_advanced(const FailureStreak& earlier, const Failure& failure) {
  return failure.step &&
         (failure.step->has_started_over || !earlier.reached || failure.step->number > *earlier.reached);
}

bool is_repeat(const FailureStreak& earlier, const Failure& failure) {
  if (earlier.alike == 0 || failure.code != earlier.code || failure.likeness != earlier.likeness) return false;
  if (failure.step) return !failure.step->has_started_over && failure.step->number == earlier.reached;
  // Workers that resume just before the bad step fail before they tell one. A kill may fall anywhere in their start.
  return !failure.is_kill;
}

}  // namespace

RestartDecision decide_restart(const RestartPolicy& policy, const FailureStreak& earlier, const Failure& failure,
                               Duration lasted) {
  const bool repeats = is_repeat(earlier, failure);
  const bool is_quick =
      lasted < (failure.is_kill ? sound_generation_if_killed : sound_generation) && !has_advanced(earlier, failure);
  RestartDecision decision{.streak = {.code = failure.code,
                                      .likeness = failure.likeness,
                                      .reached = failure.step ? failure.step->number : earlier.reached,
                                      .alike = repeats ? earlier.alike + 1 : static_cast<int>(failure.step.has_value()),
                                      .quick = is_quick ? earlier.quick + 1 : 1}};
  const FailureStreak& streak = decision.streak;

  if (policy.fatal_codes.contains(failure.code)) {
    decision.refusal = fmt::format("no restart follows, since --fatal-exit-codes has {}", failure.code);
  } else if (repeats && policy.same_failure_limit > 0 && streak.alike >= policy.same_failure_limit) {
    decision.refusal = fmt::format(
        "no restart follows, since the same failure came {} times in a row at step {}; fix its cause, or give "
        "--same-failure-limit 0 to go on trying",
        streak.alike, streak.reached.value_or(0));
  } else if (streak.quick > 1) {
    Duration pause = first_pause * (std::int64_t{1} << std::min(streak.quick - 2, most_doublings));
    if (repeats && streak.alike + 1 == policy.same_failure_limit) pause = std::max(pause, pause_before_last_try);
    decision.pause = std::min(pause, policy.longest_pause);
  }
  return decision;
}

}  // namespace idistrun::membership
