#include "launcher/diagnosis/verdict.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <numeric>

#include "launcher/diagnosis/culprit.hpp"
#include "launcher/diagnosis/quantities.hpp"
#include "rendezvous/protocol/wording.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/signal_names.hpp"
#include "runtime/base/stop_request.hpp"

namespace idistrun::diagnosis {
namespace {

namespace codes = idist::exit_codes;
using membership::Ending, membership::Finish, membership::Reason;

constexpr std::size_t lost_nodes_shown = 8;
constexpr std::size_t other_errors_shown = 3;

// TERM alone does not count, since it may have been meant for a node that leaves.
bool answers_pause_signal(const Finding& finding, bool had_pause_signal) {
  if (finding.cause == Cause::ended_by_request) return true;
  if (finding.cause == Cause::paused_on_request && finding.request != SIGTERM) return true;
  return had_pause_signal && is_pause(finding.cause);
}

std::string account_of(const Finding& culprit) {
  const std::string pid = culprit.pid == 0 ? "" : fmt::format(" (pid {})", culprit.pid);
  std::string text = fmt::format("rank {} on {}{} {}", culprit.rank, culprit.host, pid, culprit.what);
  for (const std::string& line : culprit.lines) text += "\n    " + line;
  if (!culprit.log.empty()) text += fmt::format("\n    (all of its stderr is in {})", culprit.log);
  return text;
}

std::string account_of(const membership::LostNode& node) {
  const membership::NodeAssignment& place = node.place;
  const std::string how = membership::describe(node.how);
  if (place.node_rank == membership::unstated)
    return fmt::format("the coordinator on {} was lost: {}", place.host, how);
  std::vector<int> ranks(place.workers);
  std::iota(ranks.begin(), ranks.end(), place.first_rank);
  return fmt::format("node {} on {} ({}) was lost: {}", place.node_rank, place.host, rank_list(ranks), how);
}

std::vector<int> all_ranks(const Ending& ending, std::vector<int> Evidence::* list) {
  std::vector<int> ranks;
  for (const Evidence& node : ending.evidence) ranks.insert(ranks.end(), (node.*list).begin(), (node.*list).end());
  return ranks;
}

std::string describe_other_failures(const Ending& ending, std::vector<int> failed, std::vector<int> alike) {
  std::ranges::sort(alike);
  std::erase_if(failed, [&](int rank) { return std::ranges::binary_search(alike, rank); });
  std::ranges::sort(failed);
  std::string text;
  if (!alike.empty()) text += fmt::format("\n{} failed with the same error", rank_list(alike));
  if (!failed.empty()) text += fmt::format("\n{} also failed", rank_list(failed));
  std::size_t shown = 0;
  for (Finding& error : distinct_errors(ending)) {
    error.alike.push_back(error.rank);
    std::erase_if(error.alike, [&](int rank) { return !std::ranges::binary_search(failed, rank); });
    if (error.headline.empty() || error.alike.empty()) continue;
    if (shown++ < other_errors_shown) text += fmt::format("\n    {}: {}", rank_list(error.alike), error.headline);
  }
  return text;
}

std::string describe_others(const Ending& ending, int culprit, const std::vector<int>& alike) {
  const auto others = [&](std::vector<int> Evidence::* list) {
    std::vector<int> ranks = all_ranks(ending, list);
    std::erase(ranks, culprit);
    return ranks;
  };
  const auto followed = others(&Evidence::followed), killed = others(&Evidence::killed);
  std::string text = describe_other_failures(ending, others(&Evidence::failed), alike);
  if (!followed.empty()) {
    const bool one = followed.size() == 1;
    const char* lost = ending.interruption ? ""
                       : one               ? "then lost its connection or "
                                           : "then lost their connection or ";
    text += fmt::format("\n{} {}{} stopped", rank_list(followed), lost, one ? "was" : "were");
  }
  if (!killed.empty()) text += fmt::format("; the launcher had to kill {} with SIGKILL", rank_list(killed));
  return text;
}

std::string account_of(const membership::Interruption& interruption) {
  return fmt::format("the launcher on {} received {}, and passed it on", interruption.host,
                     idist::signal_name(interruption.request.signal));
}

Finish pause_result(const Ending& ending, const Finding& first) {
  std::vector<int> paused = all_ranks(ending, &Evidence::paused), others = all_ranks(ending, &Evidence::followed);
  std::ranges::sort(paused);
  std::erase_if(others, [&](int rank) { return rank == first.rank || std::ranges::binary_search(paused, rank); });
  if (first.cause == Cause::ended_by_request) paused = {first.rank};
  std::string text =
      fmt::format("stopped on request: {} {}; start the job again to go on", rank_list(paused), first.what);
  if (ending.interruption) text += "\nbefore that, " + account_of(*ending.interruption);
  if (!others.empty()) text += fmt::format("\n{} ended otherwise, and may not have saved", rank_list(others));
  return {.code = idist::stop_request::exit_code,
          .reason = {Reason::Kind::paused, ending.interruption ? ending.interruption->host : first.host},
          .text = text};
}

Reason reason_for(const Finding& culprit) {
  const bool is_hang = culprit.cause == Cause::hung || culprit.cause == Cause::watchdog;
  return {is_hang ? Reason::Kind::hang : Reason::Kind::worker_failed,
          culprit.host,
          culprit.rank,
          culprit.exit_code,
          culprit.signal,
          is_hang ? culprit.stall : membership::Duration()};
}

int exit_code_of(const Finding& culprit, bool interrupted) {
  // The signal was ours. Python was on its way to exiting with 1.
  if (culprit.cause == Cause::error_before_stop && culprit.signal != 0 && !interrupted) return 1;
  return culprit.signal != 0 ? codes::of_signal(culprit.signal) : culprit.exit_code;
}

// Which rank raises first, and the numbers in its message, differ from one try to the next.
std::string likeness_of(const Finding& culprit) {
  constexpr std::size_t limit = 200;
  constexpr std::string_view breaks = " \t:,()[]<>'\"=";
  const auto is_plain = [](char letter) { return letter >= ' ' && letter <= '~' && (letter < '0' || letter > '9'); };
  std::string_view words = culprit.headline;
  if (words.empty() && !culprit.lines.empty() && membership::is_own_error(culprit.cause)) words = culprit.lines.back();
  std::string likeness;
  while (!words.empty() && likeness.size() < limit) {
    const std::string_view word = words.substr(0, words.find_first_of(breaks));
    if (std::ranges::all_of(word, is_plain)) likeness += word.substr(0, limit - likeness.size());
    words.remove_prefix(std::min(word.size() + 1, words.size()));
  }
  return likeness;
}

membership::Failure failure_of(const Finding& culprit, const Ending& ending, int code) {
  const bool is_kill =
      (code == codes::of_signal(SIGKILL) || code == codes::of_signal(SIGTERM)) && !culprit.out_of_memory;
  membership::Failure failure{code, is_kill ? std::to_string(culprit.rank) : likeness_of(culprit), culprit.step,
                              is_kill};
  // Often only one rank tells the step.
  if (!culprit.step) {
    for (const Evidence& node : ending.evidence) failure.step = std::max(failure.step, node.step);
  }
  return failure;
}

}  // namespace

membership::Ruling decide(Ending ending) {
  auto& interruption = ending.interruption;
  if (interruption && interruption->after_failure) interruption.reset();
  membership::Ruling ruling;
  for (const Evidence& node : ending.evidence) {
    for (const Finding& each : node.suspects) ruling.is_pause |= answers_pause_signal(each, ending.had_pause_signal);
  }
  const std::optional<Finding> culprit = ending.lost.empty() ? find_culprit(ending) : std::nullopt;
  const bool failed_by_itself = culprit && culprit->cause <= Cause::own_error;

  Finish& finish = ruling.finish;
  std::string cause;
  std::vector<int> alike;
  if (!ending.lost.empty()) {
    const membership::LostNode& first = ending.lost.front();
    finish = {.code = codes::launcher_failure, .reason = lost(Reason::Kind::node_lost, first.place.host, first.how)};
    cause = account_of(first);
    for (std::size_t i = 1; i < std::min(ending.lost.size(), lost_nodes_shown); ++i) {
      cause += "\nalso, " + account_of(ending.lost[i]);
    }
  } else if (interruption && interruption->request.time_limit && !failed_by_itself) {
    finish = {.code = codes::time_limit, .reason = {Reason::Kind::time_limit, interruption->host}};
    cause = fmt::format("the time limit ran out (--time-limit on {})", interruption->host);
  } else if (!culprit) {
    return ruling;
  } else if (culprit->cause == Cause::paused_on_request || culprit->cause == Cause::ended_by_request ||
             (interruption && is_pause(culprit->cause))) {
    finish = pause_result(ending, *culprit);
    return ruling;
  } else if (interruption && culprit->cause == Cause::ended_by_stop) {
    // All did as the signal asks, so no rank is to blame.
    finish = {.code = exit_code_of(*culprit, true),
              .reason = membership::reason_for(interruption->request, interruption->host)};
    cause = account_of(*interruption);
  } else {
    finish = {.code = exit_code_of(*culprit, interruption.has_value()),
              .reason = reason_for(*culprit),
              .record = culprit->record};
    cause = account_of(*culprit);
    alike = culprit->alike;
    if (is_certain(culprit->cause)) ruling.blamed_rank = culprit->rank;
    ruling.could_not_start = culprit->cause == Cause::could_not_start;
    if (!ruling.could_not_start && culprit->cause != Cause::watchdog && !was_asked_to_pause(ending)) {
      ruling.restart_reason.emplace(finish.reason).text = cause;
      ruling.failure = failure_of(*culprit, ending, finish.code);
    }
    if (interruption && !failed_by_itself) {
      cause += "\nbefore that, " + account_of(*interruption);
    } else if (culprit->cause == Cause::communication) {
      cause += "\nthat error points to a peer, yet no rank failed or fell behind: look at the network";
    }
  }
  finish.text = "root cause: " + cause + describe_others(ending, finish.reason.rank, alike);
  if (ending.restarts > 0) finish.text += "\nthis was after " + counted(ending.restarts, "restart");
  return ruling;
}

}  // namespace idistrun::diagnosis
