#include "launcher/diagnosis/culprit.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <map>
#include <tuple>

#include "launcher/diagnosis/quantities.hpp"

namespace idistrun::diagnosis {
namespace {

using membership::Ending;

// Ranks that learn of one failure in one collective raise within this time, even with the nodes' clocks a little apart.
constexpr double simultaneous_microseconds = 2e6;

// When a failure made us stop the workers, how they took that says nothing about the cause.
constexpr std::array after_failure{Cause::could_not_start,
                                   Cause::watchdog,
                                   Cause::foreign_signal,
                                   Cause::own_error,
                                   Cause::hung,
                                   Cause::error_before_stop,
                                   Cause::left_early,
                                   Cause::paused_on_request,
                                   Cause::ended_by_request,
                                   Cause::communication,
                                   Cause::failed_after_stop,
                                   Cause::killed_after_stop,
                                   Cause::paused_after_stop,
                                   Cause::ended_by_stop};
// When the user did, it is the result that they want to know.
constexpr std::array after_interruption{Cause::could_not_start,
                                        Cause::watchdog,
                                        Cause::foreign_signal,
                                        Cause::own_error,
                                        Cause::hung,
                                        Cause::left_early,
                                        Cause::killed_after_stop,
                                        Cause::failed_after_stop,
                                        Cause::paused_after_stop,
                                        Cause::paused_on_request,
                                        Cause::ended_by_request,
                                        Cause::ended_by_stop,
                                        Cause::error_before_stop,
                                        Cause::communication};

Finding with_host(Finding finding, const Evidence& node) {
  if (finding.host.empty()) finding.host = node.host;
  return finding;
}

// Without the times of both, the earlier report stands.
bool is_earlier(const Finding& one, const Finding& other) {
  return one.raised_at != 0 && one.raised_at < other.raised_at;
}

std::optional<Finding> first_with(const Ending& ending, Cause cause) {
  std::optional<Finding> first;
  for (const Evidence& node : ending.evidence) {
    for (const Finding& suspect : node.suspects) {
      if (suspect.cause == cause && (!first || is_earlier(suspect, *first))) first = with_host(suspect, node);
    }
  }
  return first;
}

std::vector<int> ranks_of(const Finding& error) {
  std::vector<int> ranks = error.alike;
  ranks.push_back(error.rank);
  return ranks;
}

// The same error, as that of another of the ranks that had it.
Finding moved_to(int rank, Finding error, const Ending& ending) {
  if (rank == error.rank) return error;
  std::ranges::replace(error.alike, rank, error.rank);
  error.rank = rank;
  error.pid = 0;
  error.log.clear();
  for (const Evidence& node : ending.evidence) {
    if (std::ranges::count(node.failed, rank) > 0) error.host = node.host;
  }
  return error;
}

// Of the ranks that raised, the one that more others name than any other.
std::optional<Finding> most_named(const std::vector<Finding>& errors, const Ending& ending) {
  std::map<int, std::size_t> votes;
  for (const Finding& error : errors) {
    const std::vector<int> ranks = ranks_of(error);
    for (const int rank : error.named) votes[rank] += ranks.size() - std::ranges::count(ranks, rank);
  }
  const auto most = std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; });
  const auto is_as_many = [&](const auto& vote) { return vote.second == most->second; };
  if (most == votes.end() || most->second == 0 || std::ranges::count_if(votes, is_as_many) > 1) return std::nullopt;
  for (const Finding& error : errors) {
    if (std::ranges::count(ranks_of(error), most->first) > 0) return moved_to(most->first, error, ending);
  }
  return std::nullopt;
}

// One rank's trouble can make all raise at once. Its own exception is then the one that the others name, or the rarest.
Finding likeliest(std::vector<Finding> errors, const Ending& ending) {
  Finding best = errors.front();
  for (const Finding& error : errors) {
    if (is_earlier(error, best)) best = error;
  }
  if (best.headline.empty()) return best;
  std::erase_if(errors, [&](const Finding& error) {
    const double later = static_cast<double>(error.raised_at) - static_cast<double>(best.raised_at);
    return error.headline.empty() || (best.raised_at != 0 && later > simultaneous_microseconds);
  });
  if (const auto named = most_named(errors, ending)) return *named;
  const auto commonness = [](const Finding& error) { return std::pair(error.alike.size(), !error.was_caught); };
  for (const Finding& error : errors) {
    if (commonness(error) < commonness(best) || (commonness(error) == commonness(best) && is_earlier(error, best))) {
      best = error;
    }
  }
  return best;
}

// An exception that a worker has told us of counts whether or not it was quick to exit.
std::optional<Finding> own_error(const Ending& ending) {
  std::vector<Finding> errors = distinct_errors(ending);
  std::erase_if(errors, [&](const Finding& error) {
    return error.cause != Cause::own_error && (ending.interruption || error.raised_at == 0);
  });
  return errors.empty() ? std::nullopt : std::optional(likeliest(std::move(errors), ending));
}

// The job ends with the code of the rank that failed.
Finding in_place_of(const Finding& victim, Finding culprit) {
  culprit.exit_code = victim.exit_code;
  culprit.signal = victim.signal;
  culprit.record = victim.record;
  culprit.lines.push_back(
      fmt::format("rank {} on {} {}{}", victim.rank, victim.host, victim.what, victim.lines.empty() ? "" : ":"));
  for (const std::string& line : victim.lines) culprit.lines.push_back("  " + line);
  return culprit;
}

// All that failed had only lost a peer, or waited for one in vain. This looks for that peer.
Finding peer_behind(const Finding& victim, const Ending& ending) {
  std::optional<Finding> left, absent, origin;
  std::vector<int> finished;
  bool has_timed_out = false;
  for (const Evidence& node : ending.evidence) {
    for (const Finding& suspect : node.suspects) {
      has_timed_out |= suspect.timed_out;
      // Such as a barrier in `finally`, after the real error.
      if (suspect.has_own_origin && !origin) origin.emplace(with_host(suspect, node)).cause = Cause::error_before_stop;
    }
    if (!left && !node.finished.empty()) left = left_early(node.finished.front(), node.host);
    finished.insert(finished.end(), node.finished.begin(), node.finished.end());
    const auto& own = node.absence;
    if (!own || (own->may_be_waiting && own->collectives >= victim.collectives)) continue;
    if (absent && absent->collectives <= own->collectives) continue;
    absent = {.cause = Cause::hung,
              .rank = own->rank,
              .pid = own->pid,
              .what = fmt::format("kept the others waiting until rank {} gave up", victim.rank),
              .lines = own->lines,
              .host = node.host,
              .stall = own->idle,
              .collectives = own->collectives};
  }
  if (absent && (has_timed_out || (!left && victim.stall > membership::Duration())))
    return in_place_of(victim, *absent);
  if (!left) return origin.value_or(victim);
  std::erase(finished, left->rank);
  if (!finished.empty()) left->lines.push_back(fmt::format("so did {}", rank_list(finished)));
  return in_place_of(victim, *left);
}

}  // namespace

// Ranks agree to pause among themselves, so one node's SIGTERM can end another's workers before their own arrives.
bool was_asked_to_pause(const Ending& ending) {
  bool by_term = false, by_other = false, by_launcher = false;
  for (const Evidence& node : ending.evidence) {
    for (const Finding& suspect : node.suspects) {
      if (suspect.cause == Cause::paused_after_stop) by_launcher = true;
      if (suspect.cause == Cause::ended_by_request) by_other = true;
      if (suspect.cause == Cause::paused_on_request) (suspect.request == SIGTERM ? by_term : by_other) = true;
    }
  }
  return by_other || (by_term && !by_launcher);
}

std::vector<Finding> distinct_errors(const Ending& ending) {
  std::vector<Finding> errors;
  std::map<std::vector<std::string>, std::size_t> by_lines;
  for (const Evidence& node : ending.evidence) {
    for (const Finding& suspect : node.suspects) {
      if (!is_own_error(suspect.cause)) continue;
      const auto [known, is_new] = by_lines.try_emplace(suspect.lines, errors.size());
      is_new || suspect.lines.empty() ? errors.push_back(with_host(suspect, node))
                                      : join(errors[known->second], with_host(suspect, node));
    }
  }
  return errors;
}

std::optional<Finding> find_culprit(const Ending& ending) {
  for (const Cause cause : ending.interruption ? after_interruption : after_failure) {
    if (cause == Cause::paused_on_request && !was_asked_to_pause(ending)) continue;
    const std::optional<Finding> suspect = cause == Cause::own_error ? own_error(ending) : first_with(ending, cause);
    if (!suspect) continue;
    return cause == Cause::communication && !ending.interruption ? peer_behind(*suspect, ending) : *suspect;
  }
  return std::nullopt;
}

}  // namespace idistrun::diagnosis
