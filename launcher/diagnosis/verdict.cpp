#include "launcher/diagnosis/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <numeric>

#include "launcher/diagnosis/quantities.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/signal_names.hpp"
#include "runtime/base/stop_request.hpp"

namespace idistrun::diagnosis {
namespace {

namespace codes = idist::exit_codes;

constexpr std::size_t lost_nodes_shown = 8;

// When a failure made us stop the workers, how they took that says nothing about the cause.
constexpr std::array after_failure{Cause::could_not_start,
                                   Cause::watchdog,
                                   Cause::foreign_signal,
                                   Cause::own_error,
                                   Cause::hung,
                                   Cause::error_before_stop,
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
                                        Cause::killed_after_stop,
                                        Cause::failed_after_stop,
                                        Cause::paused_after_stop,
                                        Cause::paused_on_request,
                                        Cause::ended_by_request,
                                        Cause::ended_by_stop,
                                        Cause::error_before_stop,
                                        Cause::communication};

// Ranks agree to pause among themselves, so one node's SIGTERM can end another's workers before their own arrives.
bool was_asked_to_pause(const Case& facts) {
  bool by_term = false, by_other = false, by_launcher = false;
  for (const Evidence& node : facts.nodes) {
    for (const Finding& suspect : node.suspects) {
      if (suspect.cause == Cause::paused_after_stop) by_launcher = true;
      if (suspect.cause == Cause::ended_by_request) by_other = true;
      if (suspect.cause == Cause::paused_on_request) (suspect.request == SIGTERM ? by_term : by_other) = true;
    }
  }
  return by_other || (by_term && !by_launcher);
}

void find_culprit(const Case& facts, Verdict& verdict) {
  for (const Cause cause : facts.interruption ? after_interruption : after_failure) {
    if (cause == Cause::paused_on_request && !was_asked_to_pause(facts)) continue;
    for (const Evidence& node : facts.nodes) {
      const auto suspect = std::ranges::find(node.suspects, cause, &Finding::cause);
      if (suspect == node.suspects.end()) continue;
      verdict.host = suspect->host.empty() ? node.host : suspect->host;
      verdict.culprit = *suspect;
      return;
    }
  }
}

std::string describe(const Finding& culprit, const std::string& host) {
  const std::string pid = culprit.pid == 0 ? "" : fmt::format(" (pid {})", culprit.pid);
  std::string text = fmt::format("rank {} on {}{} {}", culprit.rank, host, pid, culprit.what);
  for (const std::string& line : culprit.lines) text += "\n    " + line;
  if (!culprit.log.empty()) text += fmt::format("\n    (all of its stderr is in {})", culprit.log);
  return text;
}

std::string describe(const LostNode& node) {
  if (node.node_rank < 0) return fmt::format("the coordinator on {} was lost: {}", node.host, node.how);
  std::vector<int> ranks(node.workers);
  std::iota(ranks.begin(), ranks.end(), node.first_rank);
  return fmt::format("node {} on {} ({}) was lost: {}", node.node_rank, node.host, rank_list(ranks), node.how);
}

std::vector<int> all_ranks(const Case& facts, std::vector<int> Evidence::* list) {
  std::vector<int> ranks;
  for (const Evidence& node : facts.nodes) ranks.insert(ranks.end(), (node.*list).begin(), (node.*list).end());
  return ranks;
}

std::string describe_missing_culprit(const Case& facts) {
  const auto finished = all_ranks(facts, &Evidence::finished);
  return "\nthat error points to a peer, yet no rank failed for another reason: " +
         (finished.empty() ? "look for one that hung, or at the network"
                           : rank_list(finished) + " exited with code 0, perhaps too early");
}

std::string describe_others(const Case& facts, const Verdict& verdict) {
  const auto others = [&](std::vector<int> Evidence::* list) {
    std::vector<int> ranks = all_ranks(facts, list);
    if (verdict.culprit) std::erase(ranks, verdict.culprit->rank);
    return ranks;
  };
  const auto failed = others(&Evidence::failed), followed = others(&Evidence::followed),
             killed = others(&Evidence::killed);
  std::string text;
  if (!failed.empty()) text += fmt::format("\n{} also failed", rank_list(failed));
  if (!followed.empty()) {
    const bool one = followed.size() == 1;
    const char* lost = facts.interruption ? ""
                       : one              ? "then lost its connection or "
                                          : "then lost their connection or ";
    text += fmt::format("\n{} {}{} stopped", rank_list(followed), lost, one ? "was" : "were");
  }
  if (!killed.empty()) text += fmt::format("; the launcher had to kill {} with SIGKILL", rank_list(killed));
  return text;
}

std::string describe(const Interruption& interruption) {
  return fmt::format("the launcher on {} received {}, and passed it on", interruption.host,
                     idist::signal_name(interruption.signal));
}

Verdict pause_verdict(const Case& facts, const Finding& first, const std::string& host) {
  std::vector<int> paused = all_ranks(facts, &Evidence::paused), others = all_ranks(facts, &Evidence::followed);
  std::ranges::sort(paused);
  std::erase_if(others, [&](int rank) { return rank == first.rank || std::ranges::binary_search(paused, rank); });
  if (first.cause == Cause::ended_by_request) paused = {first.rank};
  std::string text =
      fmt::format("stopped on request: {} {}; start the job again to go on", rank_list(paused), first.what);
  if (facts.interruption) text += "\nbefore that, " + describe(*facts.interruption);
  if (!others.empty()) text += fmt::format("\n{} ended otherwise, and may not have saved", rank_list(others));
  return {.exit_code = idist::stop_request::exit_code,
          .text = text,
          .host = facts.interruption ? facts.interruption->host : host};
}

int exit_code_of(const Finding& culprit, bool interrupted) {
  // The signal was ours. Python was on its way to exiting with 1.
  if (culprit.cause == Cause::error_before_stop && culprit.signal != 0 && !interrupted) return 1;
  return culprit.signal != 0 ? codes::of_signal(culprit.signal) : culprit.exit_code;
}

}  // namespace

Verdict decide(const Case& facts) {
  Verdict verdict;
  const auto& interruption = facts.interruption;
  if (facts.lost.empty()) find_culprit(facts, verdict);
  const bool failed_by_itself = verdict.culprit && verdict.culprit->cause <= Cause::own_error;

  std::string cause;
  if (!facts.lost.empty()) {
    verdict = {.exit_code = codes::launcher_failure, .host = facts.lost.front().host};
    cause = describe(facts.lost.front());
    for (std::size_t i = 1; i < std::min(facts.lost.size(), lost_nodes_shown); ++i) {
      cause += "\nalso, " + describe(facts.lost[i]);
    }
  } else if (interruption && interruption->time_limit && !failed_by_itself) {
    verdict = {.exit_code = codes::time_limit, .host = interruption->host};
    cause = fmt::format("the time limit ran out (--time-limit on {})", interruption->host);
  } else if (!verdict.culprit) {
    return verdict;
  } else if (verdict.culprit->cause == Cause::paused_on_request || verdict.culprit->cause == Cause::ended_by_request ||
             (interruption && is_pause(verdict.culprit->cause))) {
    return pause_verdict(facts, *verdict.culprit, verdict.host);
  } else if (interruption && verdict.culprit->cause == Cause::ended_by_stop) {
    // All did as the signal asks, so no rank is to blame.
    cause = describe(*interruption);
    verdict = {.exit_code = exit_code_of(*verdict.culprit, true), .host = interruption->host};
  } else {
    const Finding& culprit = *verdict.culprit;
    verdict.exit_code = exit_code_of(culprit, interruption.has_value());
    cause = describe(culprit, verdict.host);
    const bool is_final = culprit.cause == Cause::could_not_start || culprit.cause == Cause::watchdog;
    if (!is_final && !was_asked_to_pause(facts)) verdict.restart_reason = cause;
    if (interruption && !failed_by_itself) {
      cause += "\nbefore that, " + describe(*interruption);
    } else if (culprit.cause == Cause::communication) {
      cause += describe_missing_culprit(facts);
    }
  }
  verdict.text = "root cause: " + cause + describe_others(facts, verdict);
  if (facts.restarts > 0) {
    verdict.text += "\nthis was after " + counted(facts.restarts, "restart");
  }
  return verdict;
}

}  // namespace idistrun::diagnosis
