#include "rendezvous/protocol/restart_policy.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace idistrun::membership {
namespace {

constexpr Duration sound_generation{2000};
constexpr Duration first_pause{250};
constexpr int most_doublings = 30;
// A short outage also fails each generation alike, at the step of its checkpoint. It must not pass for a bug.
constexpr Duration pause_before_last_try{5000};

}  // namespace

RestartDecision decide_restart(const RestartPolicy& policy, const FailureStreak& earlier, const Failure& failure,
                               Duration lasted) {
  const bool has_advanced = failure.step && earlier.last.step && *failure.step > *earlier.last.step;
  const bool is_quick = lasted < sound_generation && !has_advanced;
  const bool is_repeat = failure.step && failure == earlier.last;
  RestartDecision decision{.streak = {.last = failure,
                                      .alike = is_repeat ? earlier.alike + 1 : 1,
                                      .quick = is_quick ? earlier.quick + 1 : 1}};
  const FailureStreak& streak = decision.streak;

  if (policy.fatal_codes.contains(failure.code)) {
    decision.refusal = fmt::format("no restart follows, since --fatal-exit-codes has {}", failure.code);
  } else if (is_repeat && policy.same_failure_limit > 0 && streak.alike >= policy.same_failure_limit) {
    decision.refusal = fmt::format(
        "no restart follows, since the same failure came {} times in a row at step {}; fix its cause, or give "
        "--same-failure-limit 0 to go on trying",
        streak.alike, *failure.step);
  } else if (streak.quick > 1) {
    Duration pause = first_pause * (std::int64_t{1} << std::min(streak.quick - 2, most_doublings));
    if (is_repeat && streak.alike + 1 == policy.same_failure_limit) pause = std::max(pause, pause_before_last_try);
    decision.pause = std::min(pause, policy.longest_pause);
  }
  return decision;
}

}  // namespace idistrun::membership
