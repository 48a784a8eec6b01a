// The part of the coordinator that applies the restart policy, and gives nodes' places to spares.
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "rendezvous/membership/coordinator.hpp"
#include "rendezvous/protocol/wording.hpp"

namespace idistrun::membership {
namespace {

// A shorter one is over before anybody wonders.
constexpr Duration least_announced_pause{1000};

}  // namespace

bool Coordinator::grant_restart(Ruling& ruling) {
  const auto lasted = std::chrono::ceil<Duration>(std::min(teardown_.began, context_.now) - started_at_);
  const RestartDecision decision =
      decide_restart(context_.config.restart_policy, job_state_.failures, ruling.failure, lasted);
  if (!decision.refusal.empty()) {
    ruling.finish.text += "\n" + decision.refusal;
    return false;
  }
  job_state_.failures = decision.streak;
  if (decision.pause > Duration()) restart_at_ = context_.now + decision.pause;
  if (decision.pause >= least_announced_pause) {
    context_.warn(fmt::format("{} failures in quick succession; waiting {:g} s before restart {} of {}",
                              decision.streak.quick, std::chrono::duration<double>(decision.pause).count(),
                              job_state_.restarts + 1, job_state_.max_restarts));
  }
  return true;
}

void Coordinator::call_off_restart(const Reason& reason) {
  finish({.code = rendezvous_failure_code,
          .reason = reason,
          .text = fmt::format("root cause: {}\nthe job was waiting to restart, since {}", describe(reason),
                              describe(job_state_.reason))});
}

bool Coordinator::has_spare_for(PeerId peer) const {
  const std::vector<PeerId> others = roster_.choose(peer);
  return roster_.suffices(roster_.size_of(others)) && std::ranges::any_of(others, [&](PeerId other) {
           return !generation_.has(other) && roster_.nodes().at(other).state == Roster::State::ready;
         });
}

bool Coordinator::swap_out(const Ruling& ruling) {
  const auto peer = ruling.blamed_rank ? generation_.node_of(*ruling.blamed_rank) : std::nullopt;
  if (!peer || !roster_.nodes().contains(*peer) || roster_.nodes().at(*peer).state != Roster::State::ready)
    return false;
  if (roster_.blame(*peer) < failures_until_swapped && !ruling.could_not_start) return false;
  if (!(ruling.could_not_start ? roster_.suffices(roster_.size_of(roster_.choose(peer))) : has_spare_for(*peer)))
    return false;
  roster_.set(*peer, Roster::State::benched);
  return true;
}

void Coordinator::swap_straggler(Reason reason) {
  const auto peer = generation_.node_of(reason.rank);
  if (phase_ != Phase::running || !peer || generation_.is_ending() || context_.now < pause_.saving_end) return;
  if (!may_regroup() || !has_spare_for(*peer)) {
    if (std::exchange(told_of_no_spare_in_, job_state_.generation) == job_state_.generation) return;
    return context_.warn(
        fmt::format("{} keeps its place, since {}", reason.host,
                    may_regroup() ? "no spare can take it; start one more node" : "the job may not regroup again"));
  }
  roster_.set(*peer, Roster::State::benched);
  reason.is_node_replaced = true;
  regroup(reason);
}

}  // namespace idistrun::membership
