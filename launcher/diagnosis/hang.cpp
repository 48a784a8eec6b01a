#include "launcher/diagnosis/hang.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <span>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/diagnosis/stacks.hpp"
#include "launcher/diagnosis/waits.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::diagnosis {
namespace {

constexpr std::size_t suspects_shown = 4;
constexpr std::size_t groups_shown = 4;

const char* by_number(const std::vector<int>& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

std::string time_text(double seconds) {
  return fmt::format("{:g} s", seconds < 10 ? std::floor(seconds * 10) / 10 : std::floor(seconds));
}

std::string with_host(const Snapshot& job, const std::vector<int>& ranks) {
  const RankState& first = job[ranks.front()];
  const bool is_shared = std::ranges::all_of(ranks, [&](int rank) { return job[rank].node == first.node; });
  if (!is_shared) return rank_list(ranks);
  return fmt::format("{} on {}", rank_list(ranks),
                     first.host.empty() ? fmt::format("node {}", first.node) : first.host);
}

std::string whereabouts(const RankState& state) {
  const std::string who = fmt::format("rank {}", state.rank), place = place_in(state.said.stack);
  const std::string in_place =
      place.empty() ? "" : (state.has_current_stack ? ", in " : "; it was last seen in ") + place;
  switch (state.condition) {
    case Condition::unreachable:
      return fmt::format("{} is on node {}, which does not answer", who, state.node);
    case Condition::exited:
      return who + " has exited already";
    case Condition::stopped:
      return fmt::format("{} is stopped, as by SIGSTOP or a debugger{}; kill -CONT {} resumes it", who, in_place,
                         state.pid);
    case Condition::blocked_on_output:
      return fmt::format("{} is blocked on output{}; whatever reads the launcher's output has fallen behind", who,
                         in_place);
    case Condition::in_kernel:
      return fmt::format("{} is waiting for a disk, a file server or a driver{}", who, in_place);
    case Condition::running:
      break;
  }
  if (!place.empty())
    return who + (state.has_current_stack ? " is in " : " does not answer; it was last seen in ") + place;
  return fmt::format("{} (pid {}) {}", who, state.pid,
                     state.inspected ? "does not tell where it is" : "has not loaded idist, or a Python with our hook");
}

// Follows the rank's name.
std::string what_is_missing(const Snapshot& job, const std::vector<int>& absent, const Wait& wait) {
  const char* have = by_number(absent, "has", "have");
  const SelfReport& first = job[absent.front()].said;
  if (wait.joining && first.joined) return fmt::format("{} not called {} again", have, wait.operation);
  if (wait.joining)
    return fmt::format("{} not initialised: {} not called {}", have, by_number(absent, "it has", "they have"),
                       wait.operation);
  if (is_message(wait)) return fmt::format("{} not answered {}", have, describe(wait));
  const bool is_inside = first.wait.operation == wait.operation && first.wait.number == wait.number;
  return fmt::format("{} not {} {}", have, is_inside ? "finished" : "entered", describe(wait));
}

membership::Duration stall_of(const Hang& hang) {
  return std::chrono::floor<membership::Duration>(std::chrono::duration<double>(hang.seconds));
}

membership::Reason report_on(const RankState& state, const Hang& hang, std::string text,
                             const std::vector<std::string>& lines) {
  for (const std::string& line : lines) text += "\n    " + line;
  return {.kind = membership::Reason::Kind::hang,
          .host = state.host,
          .rank = state.rank,
          .stall = stall_of(hang),
          .text = std::move(text)};
}

Finding blame(const RankState& state, const Hang& hang, std::string what, std::vector<std::string> lines) {
  return {.cause = Cause::hung,
          .rank = state.rank,
          .pid = state.pid,
          .exit_code = idist::exit_codes::time_limit,
          .what = std::move(what),
          .lines = std::move(lines),
          .host = state.host,
          .stall = stall_of(hang)};
}

std::string describe_waiters(const CallGroup& call_group) {
  return fmt::format("{} {} in {}{}", rank_list(call_group.ranks), by_number(call_group.ranks, "waits", "wait"),
                     describe(call_group.wait),
                     call_group.awaited.empty() ? "" : " for " + rank_list(call_group.awaited));
}

class WaitGraph {
 public:
  WaitGraph(const Snapshot& job, double seconds)
      : job_(job), seconds_(seconds), call_groups_(find_call_groups(job, seconds)), call_group_of_(job.size(), none) {
    for (std::size_t index = 0; index < call_groups_.size(); ++index) {
      for (const int rank : call_groups_[index].ranks) call_group_of_[rank] = index;
    }
  }

  std::optional<Hang> conclude() const {
    std::optional<Hang> harmless;
    for (const CallGroup& call_group : call_groups_) {
      std::vector<int> absent;
      std::ranges::copy_if(call_group.awaited, std::back_inserter(absent), [this](int rank) { return is_stuck(rank); });
      if (absent.empty() || (call_group.needs_any && absent != call_group.awaited)) continue;
      Hang hang = absence(call_group, absent);
      if (hang.failure) return hang;
      if (!harmless) harmless = std::move(hang);
    }
    if (harmless) return harmless;
    const std::vector<CallGroup> circle = deadlocked();
    return circle.empty() ? std::nullopt : std::optional(deadlock(circle));
  }

 private:
  static constexpr std::size_t none = -1;

  bool is_stuck(int rank) const {
    const RankState& state = job_[rank];
    if (state.condition == Condition::unreachable) return true;
    return call_group_of_[rank] == none && state.idle >= seconds_ && (!is_waiting(state) || state.said.wait.queued);
  }

  bool is_to_blame(int rank) const {
    const RankState& state = job_[rank];
    return state.condition != Condition::unreachable && state.unblocked >= seconds_;
  }

  Hang absence(const CallGroup& call_group, const std::vector<int>& absent) const {
    Hang hang{.waiter = call_group.ranks.front(), .seconds = call_group.waited};
    const std::string waited = fmt::format("; {} {} waited {}", rank_list(call_group.ranks),
                                           by_number(call_group.ranks, "has", "have"), time_text(hang.seconds));
    std::vector<std::string> lines;
    for (const int rank : std::span(absent).first(std::min(absent.size(), suspects_shown))) {
      hang.suspects.push_back(rank);
      lines.push_back(whereabouts(job_[rank]));
    }
    for (const CallGroup& other : std::span(call_groups_).first(std::min(call_groups_.size(), groups_shown))) {
      if (&other != &call_group) lines.push_back(describe_waiters(other));
    }
    hang.report = report_on(
        job_[absent.front()], hang,
        fmt::format("hang: {} {}{}", with_host(job_, absent), what_is_missing(job_, absent, call_group.wait), waited),
        lines);
    if (const auto culprit = std::ranges::find_if(absent, [this](int rank) { return is_to_blame(rank); });
        culprit != absent.end()) {
      const std::string what = "hung past --hang-timeout: it " + what_is_missing(job_, {*culprit}, call_group.wait);
      hang.failure = blame(job_[*culprit], hang, what + waited, lines);
    }
    return hang;
  }

  // The call groups from which no chain of waits leads to a rank that may yet come.
  std::vector<CallGroup> deadlocked() const {
    std::vector<std::vector<std::size_t>> waiting_for(call_groups_.size());
    std::vector<std::size_t> unblocked;
    for (std::size_t index = 0; index < call_groups_.size(); ++index) {
      for (const int rank : call_groups_[index].awaited) {
        auto& list = call_group_of_[rank] == none ? unblocked : waiting_for[call_group_of_[rank]];
        if (list.empty() || list.back() != index) list.push_back(index);
      }
    }
    std::vector<bool> may_go_on(call_groups_.size());
    for (std::size_t i = 0; i < unblocked.size(); ++i) {
      const std::size_t index = unblocked[i];
      if (!may_go_on[index]) unblocked.insert(unblocked.end(), waiting_for[index].begin(), waiting_for[index].end());
      may_go_on[index] = true;
    }
    std::vector<CallGroup> rest;
    for (std::size_t index = 0; index < call_groups_.size(); ++index) {
      if (!may_go_on[index]) rest.push_back(call_groups_[index]);
    }
    return rest;
  }

  // The smallest call group is the likeliest to have strayed.
  Hang deadlock(const std::vector<CallGroup>& circle) const {
    const CallGroup &most = circle.front(), &fewest = circle.back();
    Hang hang{.waiter = most.ranks.front(), .seconds = most.waited};
    std::vector<std::string> lines;
    for (std::size_t i = 0; i < std::min(circle.size(), groups_shown); ++i) {
      const CallGroup& call_group = circle[circle.size() - 1 - i];
      hang.suspects.push_back(call_group.ranks.front());
      if (circle.size() > 1) lines.push_back(describe_waiters(call_group));
      lines.push_back(whereabouts(job_[call_group.ranks.front()]));
    }
    std::string what;
    if (circle.size() == 1) {
      what = fmt::format("in {}, which has not ended in {} although no rank is missing; look at the network",
                         describe(most.wait), time_text(hang.seconds));
    } else {
      what = fmt::format("in {}, but {} {} in {}; these different calls have waited {} for each other",
                         describe(fewest.wait), rank_list(most.ranks), by_number(most.ranks, "is", "are"),
                         describe(most.wait), time_text(hang.seconds));
    }
    hang.report = report_on(
        job_[fewest.ranks.front()], hang,
        fmt::format("hang: {} {} {}", with_host(job_, fewest.ranks), by_number(fewest.ranks, "is", "are"), what),
        lines);
    hang.failure = blame(job_[fewest.ranks.front()], hang, "hung past --hang-timeout: it is " + what, lines);
    return hang;
  }

  const Snapshot& job_;
  double seconds_;
  std::vector<CallGroup> call_groups_;
  std::vector<std::size_t> call_group_of_;  // by rank
};

}  // namespace

std::optional<Hang> find_hang(const Snapshot& job, double seconds) { return WaitGraph(job, seconds).conclude(); }

}  // namespace idistrun::diagnosis
