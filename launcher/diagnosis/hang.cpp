#include "launcher/diagnosis/hang.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <span>
#include <tuple>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/diagnosis/stacks.hpp"
#include "launcher/diagnosis/waits.hpp"
#include "launcher/diagnosis/whereabouts.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::diagnosis {
namespace {

constexpr std::size_t suspects_shown = 4;
constexpr std::size_t groups_shown = 4;
constexpr std::size_t stalled_stacks_read = 64;

const char* by_number(const std::vector<int>& ranks, const char* one, const char* several) {
  return ranks.size() == 1 ? one : several;
}

std::string with_host(const Snapshot& job, const std::vector<int>& ranks) {
  const RankState& first = job[ranks.front()];
  const bool is_shared = std::ranges::all_of(ranks, [&](int rank) { return job[rank].node == first.node; });
  if (!is_shared) return rank_list(ranks);
  return fmt::format("{} on {}", rank_list(ranks),
                     first.host.empty() ? fmt::format("node {}", first.node) : first.host);
}

bool is_at_store(const Wait& wait) { return wait.operation.starts_with("Store."); }

bool has_own_limit(const RankState& state) {
  return std::ranges::any_of(state.heartbeat.sections, [](const auto& section) { return section.timeout > 0; });
}

// A debugger on one rank holds up all.
double seconds_without_debugger(const Snapshot& job) {
  double seconds = std::numeric_limits<double>::max();
  for (const RankState& state : job) seconds = std::min(seconds, state.since_debugger.value_or(seconds));
  return seconds;
}

// Whether a rank can be done with its part long before the others are.
bool is_uneven(const Wait& wait) {
  constexpr std::array rooted{"broadcast", "reduce", "gather", "scatter"};
  const std::string name = wait.operation.substr(0, wait.operation.find("_oop"));
  return std::ranges::count(rooted, name) > 0 || name.starts_with("all_to_all") || name.starts_with("alltoall");
}

// Follows the rank's name.
std::string what_is_missing(const Snapshot& job, const std::vector<int>& absent, const Wait& wait) {
  const char* have = by_number(absent, "has", "have");
  const SelfReport& first = job[absent.front()].said;
  if (wait.joining && first.joined) return fmt::format("{} not called {} again", have, wait.operation);
  if (wait.joining)
    return fmt::format("{} not initialised: {} not called {}", have, by_number(absent, "it has", "they have"),
                       wait.operation);
  if (is_at_store(wait)) return fmt::format("{} not set the key that {} waits for", have, wait.operation);
  if (is_message(wait) || wait.anyone) return fmt::format("{} not answered {}", have, describe(wait));
  const bool is_inside = first.wait.operation == wait.operation && first.wait.number == wait.number;
  return fmt::format("{} not {} {}", have, is_inside ? "finished" : "entered", describe(wait));
}

membership::Reason report_on(const RankState& state, const Hang& hang, std::string text,
                             const std::vector<std::string>& lines) {
  for (const std::string& line : lines) text += "\n    " + line;
  return {.kind = membership::Reason::Kind::hang,
          .host = state.host,
          .rank = state.rank,
          .stall = duration_of(hang.seconds),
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
          .stall = duration_of(hang.seconds)};
}

void add_whereabouts(const RankState& state, std::vector<std::string>& lines) {
  std::ranges::move(whereabouts(state), std::back_inserter(lines));
}

// A call that was left to a GPU, or is asynchronous, is not where the rank has got to.
std::string call_site(const SelfReport& said) {
  const std::string place = place_in(said.call_stack.empty() && !said.wait.queued ? said.stack : said.call_stack);
  return place.empty() ? "" : ", called in " + place;
}

std::string describe_waiters(const Snapshot& job, const CallGroup& call_group) {
  const bool knows_whom = !call_group.awaited.empty() && !call_group.needs_any;
  return fmt::format("{} {} in {}{}{}", rank_list(call_group.ranks), by_number(call_group.ranks, "waits", "wait"),
                     describe(call_group.wait), knows_whom ? " for " + rank_list(call_group.awaited) : "",
                     call_site(job[call_group.ranks.front()].said));
}

// The rank itself, unless it has waited that long for another that can be seen.
int end_of_waits(const Snapshot& job, const std::vector<CallGroup>& call_groups, int rank, double seconds) {
  for (std::size_t step = 0; step < call_groups.size() && job[rank].waited >= seconds; ++step) {
    const auto own =
        std::ranges::find_if(call_groups, [&](const auto& each) { return std::ranges::count(each.ranks, rank) > 0; });
    if (own == call_groups.end() || own->needs_any || own->awaited.empty()) break;
    if (job[own->awaited.front()].condition == Condition::unreachable) break;
    rank = own->awaited.front();
  }
  return rank;
}

// XLA's calls are not seen. A rank in JAX's code is likelier to be in one, and a rank at JAX's exit waits for all.
int likelihood_of_waiting(const RankState& state) {
  const std::vector<StackFrame>& stack = state.said.stack;
  if (stack.empty() || stack.front().file.find("/jax/") == std::string::npos) return 0;
  return stack.front().function == "shutdown" ? 1 : 2;
}

// No rank waits for another, and yet none does anything. The rarest place is the likeliest cause.
std::optional<Hang> find_stall(const Snapshot& job, double seconds) {
  std::map<std::string, std::vector<int>> by_place;
  Hang hang{.seconds = std::numeric_limits<double>::max()};
  bool is_output_slow = false;
  for (const RankState& state : job) {
    if (state.condition == Condition::exited) continue;
    if (state.resting < seconds || (is_waiting(state) && !state.said.wait.queued)) return std::nullopt;
    hang.seconds = std::min(hang.seconds, state.resting);
    is_output_slow |= state.unblocked < seconds;
    by_place[place_in(state.said.stack)].push_back(state.rank);
    if (hang.suspects.size() < stalled_stacks_read) hang.suspects.push_back(state.rank);
  }
  if (by_place.empty()) return std::nullopt;
  // C++ ranks have a place only once they have been asked for it.
  if (by_place.size() > 1) by_place.erase("");
  std::vector<std::vector<int>> groups;
  groups.reserve(by_place.size());
  for (auto& [_, ranks] : by_place) groups.push_back(std::move(ranks));
  std::ranges::sort(groups, {}, [&](const std::vector<int>& ranks) {
    return std::tuple(ranks.size(), likelihood_of_waiting(job[ranks.front()]), ranks.front());
  });
  std::vector<std::string> lines;
  for (const std::vector<int>& ranks : std::span(groups).first(std::min(groups.size(), groups_shown))) {
    add_whereabouts(job[ranks.front()], lines);
    const std::vector<int> others(ranks.begin() + 1, ranks.end());
    if (!others.empty()) lines.push_back(fmt::format("so {} {}", by_number(others, "is", "are"), rank_list(others)));
  }
  const RankState& first = job[hang.waiter = groups.front().front()];
  const std::string what =
      fmt::format("every rank has been blocked and idle for {}, outside any collective, as when storage stalls",
                  time_text(hang.seconds));
  hang.report = report_on(first, hang, "hang: " + what, lines);
  if (!is_output_slow) hang.failure = blame(first, hang, "hung past --hang-timeout: " + what, lines);
  return hang;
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
      const auto may_answer = [this](int rank) { return call_group_of_[rank] == none && !is_stuck(rank); };
      // A rank that has finished may well have done its part, so it counts only if nobody else is missing.
      const auto has_finished = [this](int rank) { return job_[rank].has_finished; };
      if (!std::ranges::all_of(call_group.awaited, has_finished)) std::erase_if(absent, has_finished);
      if (absent.empty() || (call_group.needs_any && std::ranges::any_of(call_group.awaited, may_answer))) continue;
      Hang hang = absence(call_group, absent);
      if (hang.failure) return hang;
      if (!harmless) harmless = std::move(hang);
    }
    if (harmless) return harmless;
    if (auto hang = silence()) return hang;
    if (std::ranges::any_of(job_, has_own_limit)) return std::nullopt;
    const std::vector<CallGroup> circle = deadlocked();
    return circle.empty() ? find_stall(job_, seconds_) : std::optional(deadlock(circle));
  }

  std::optional<Hang> desertion() const {
    for (const CallGroup& call_group : call_groups_) {
      const auto has_left = [&](int rank) {
        const RankState& state = job_[rank];
        return state.has_finished ? !is_uneven(call_group.wait)
                                  : !state.parting_words.empty() && state.resting >= seconds_;
      };
      if (call_group.needs_any || call_group.awaited.empty() || job_[call_group.ranks.front()].said.runs_ahead ||
          !std::ranges::all_of(call_group.awaited, has_left)) {
        continue;
      }
      const RankState& first = job_[call_group.awaited.front()];
      Finding failure = left_early(first.rank, first.host);
      if (!first.has_finished) failure.what = "ended its script after an error, and a thread keeps it alive";
      failure.lines = first.parting_words;
      failure.lines.push_back(describe_waiters(job_, call_group));
      return Hang{.waiter = call_group.ranks.front(), .failure = failure};
    }
    return std::nullopt;
  }

 private:
  static constexpr std::size_t none = -1;

  bool is_stuck(int rank) const {
    const RankState& state = job_[rank];
    if (state.condition == Condition::unreachable) return true;
    if (has_own_limit(state)) return false;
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
      add_whereabouts(job_[rank], lines);
    }
    for (const CallGroup& other : std::span(call_groups_).first(std::min(call_groups_.size(), groups_shown))) {
      if (&other != &call_group) lines.push_back(describe_waiters(job_, other));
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

  // The rank at the lowest step is the likeliest to hold up the others, in ways that we cannot see.
  std::optional<Hang> silence() const {
    std::vector<int> silent;
    for (const RankState& state : job_) {
      if (state.heartbeat.silence >= seconds_ && !has_own_limit(state) && call_group_of_[state.rank] == none &&
          is_to_blame(state.rank))
        silent.push_back(state.rank);
    }
    if (silent.empty()) return std::nullopt;
    std::ranges::stable_sort(silent, {}, [this](int rank) { return job_[rank].heartbeat.step; });
    const RankState& first = job_[silent.front()];
    Hang hang{.waiter = first.rank, .seconds = first.heartbeat.silence.value_or(0)};
    std::vector<std::string> lines;
    for (const int rank : std::span(silent).first(std::min(silent.size(), suspects_shown))) {
      hang.suspects.push_back(rank);
      add_whereabouts(job_[rank], lines);
    }
    const std::string what =
        fmt::format("sent no heartbeat for {}{}", time_text(hang.seconds),
                    first.heartbeat.step ? fmt::format(", since step {}", *first.heartbeat.step) : "");
    hang.report = report_on(
        first, hang, fmt::format("hang: {} {} {}", with_host(job_, silent), by_number(silent, "has", "have"), what),
        lines);
    hang.failure = blame(first, hang, "hung past --hang-timeout: it has " + what, lines);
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
      if (circle.size() == 1) {
        add_whereabouts(job_[call_group.ranks.front()], lines);
      } else {
        lines.push_back(describe_waiters(job_, call_group));
        add_handling(job_[call_group.ranks.front()], lines);
      }
    }
    std::string what;
    if (circle.size() == 1 && most.needs_any) {
      what = fmt::format("in {} for {} now, and no rank is left that could end it", describe(most.wait),
                         time_text(hang.seconds));
    } else if (circle.size() == 1) {
      what = fmt::format(
          "in {}, which has not ended in {} although no rank is missing; look at the network, and at any GPUs",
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

std::optional<Hang> find_hang(const Snapshot& job, double seconds) {
  return seconds_without_debugger(job) < seconds ? std::nullopt : WaitGraph(job, seconds).conclude();
}

std::optional<Hang> find_overrun(const Snapshot& job) {
  const double undisturbed = seconds_without_debugger(job);
  for (const RankState& state : job) {
    for (const Heartbeat::Section& section : state.heartbeat.sections) {
      if (section.timeout <= 0 || std::min(section.seconds, undisturbed) < section.timeout) continue;
      const std::vector<CallGroup> call_groups = find_call_groups(job, 0);
      const RankState& culprit = job[end_of_waits(job, call_groups, state.rank, section.timeout / 2)];
      Hang hang{.suspects = {culprit.rank}, .waiter = state.rank, .seconds = section.seconds};
      const std::string what =
          fmt::format("{} section \"{}\" for longer than its timeout of {}",
                      &culprit == &state ? "has been in" : fmt::format("has kept rank {} in", state.rank), section.name,
                      time_text(section.timeout));
      const std::vector<std::string> lines = whereabouts(culprit);
      hang.report = report_on(culprit, hang, fmt::format("hang: {} {}", with_host(job, {culprit.rank}), what), lines);
      hang.failure = blame(culprit, hang, "hung: it " + what, lines);
      return hang;
    }
  }
  return std::nullopt;
}

std::optional<Hang> find_desertion(const Snapshot& job, double seconds) { return WaitGraph(job, seconds).desertion(); }

}  // namespace idistrun::diagnosis
