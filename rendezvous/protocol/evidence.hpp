// What a node tells the coordinator about the end of its workers. launcher/diagnosis gathers it and judges it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "rendezvous/protocol/basics.hpp"

namespace idistrun::membership {

// What torch's @record, or the idist library, wrote to TORCHELASTIC_ERROR_FILE.
struct ErrorRecord {
  std::string message;
  std::string callstack;
  std::string timestamp;
  std::optional<bool> is_communication;
};

enum class Cause {
  none,
  could_not_start,
  foreign_signal,
  own_error,
  error_before_stop,  // it had raised, and was slow to exit
  hung,               // found while it still ran
  watchdog,           // as hung, but by one of torchrun's watchdogs, which allow no restart
  left_early,         // it succeeded while others needed it
  communication,
  killed_after_stop,
  failed_after_stop,
  ended_by_stop,
  paused_after_stop,  // it exited with stop_request::exit_code when the launcher stopped it
  paused_on_request,  // the same, on any other signal
  ended_by_request,   // SIGUSR1 came before it had a handler, or before it was started
};

// Whether there is no point in waiting for a better suspect.
constexpr bool is_certain(Cause cause) { return cause != Cause::none && cause < Cause::communication; }

// Whether the other workers should be stopped. After a pause they need not be, and may still be saving.
constexpr bool is_failure(Cause cause) { return cause != Cause::none && cause != Cause::paused_on_request; }

constexpr bool is_own_error(Cause cause) { return cause == Cause::own_error || cause == Cause::error_before_stop; }

constexpr bool is_pause(Cause cause) { return cause == Cause::paused_after_stop || cause == Cause::paused_on_request; }

// The last step in a worker's heartbeats.
struct ToldStep {
  bool has_started_over = false;  // as with each epoch, so that the number does not say how far the job is
  std::int64_t number = 0;

  auto operator<=>(const ToldStep&) const = default;
};

// What one worker's end says about the cause of a failure.
struct Finding {
  Cause cause = Cause::none;
  int rank = 0;
  int pid = 0;
  int exit_code = 0;
  int signal = 0;
  int request = 0;          // the signal that it paused for
  bool unprompted = false;  // it ended before it was told to
  std::string what;         // follows "rank 5 on n2 "
  std::vector<std::string> lines;
  std::optional<ErrorRecord> record;
  std::string log;
  std::string host;  // if it is not that of the node whose evidence this is
  Duration stall{};  // how long others had waited for it, or after `communication` how long it had waited itself
  std::int64_t collectives = 0;
  bool timed_out = false;
  bool has_own_origin = false;  // it lost its peer while it handled an exception of its own

  // Of an exception.
  std::string headline;
  std::int64_t raised_at = 0;  // in microseconds since the epoch, if the worker has told us
  bool was_caught = false;
  std::vector<int> named;  // the ranks that it speaks of
  std::vector<int> alike;  // the other ranks with the same lines

  std::optional<ToldStep> step;
  bool out_of_memory = false;
};

// Makes one of two errors with the same lines. The earlier stands for both.
inline void join(Finding& error, Finding other) {
  if (other.raised_at != 0 && other.raised_at < error.raised_at) std::swap(error, other);
  error.alike.push_back(other.rank);
  error.alike.insert(error.alike.end(), other.alike.begin(), other.alike.end());
}

// A worker that had made no call for a while when it was stopped. Others may have timed out waiting for it.
struct Absence {
  int rank = 0;
  int pid = 0;
  Duration idle{};
  std::int64_t collectives = 0;
  bool may_be_waiting = false;  // for a call that it left to a GPU
  std::vector<std::string> lines;
};

// It stays small, however many of the node's workers failed.
struct Evidence {
  static constexpr int errors_kept = 8;

  std::string host;
  std::vector<Finding> suspects;  // the first of each cause, and of each of a few different errors
  std::vector<int> failed;        // ranks with a certain cause of their own
  std::vector<int> followed;      // all other ranks that did not succeed
  std::vector<int> killed;        // those of them that needed SIGKILL
  std::vector<int> paused;        // those of them that exited in order to go on later
  std::vector<int> finished;      // ranks that succeeded without being told to stop

  std::optional<Absence> absence;  // of the worker that is furthest behind
  std::optional<ToldStep> step;    // of the one that is furthest ahead

  // In the order in which the workers ended.
  void add(Finding finding) {
    step = std::max(step, finding.step);
    if (finding.cause == Cause::none && finding.unprompted) finished.push_back(finding.rank);
    if (finding.cause == Cause::none) return;
    (is_certain(finding.cause) ? failed : followed).push_back(finding.rank);
    if (finding.cause == Cause::killed_after_stop) killed.push_back(finding.rank);
    if (is_pause(finding.cause)) paused.push_back(finding.rank);
    const auto known = std::ranges::count_if(suspects, [&](const Finding& suspect) {
      return suspect.cause == finding.cause && suspect.has_own_origin == finding.has_own_origin;
    });
    if (known == 0) return suspects.push_back(std::move(finding));
    if (!is_own_error(finding.cause) || finding.lines.empty()) return;
    for (Finding& suspect : suspects) {
      if (suspect.cause == finding.cause && suspect.lines == finding.lines) return join(suspect, std::move(finding));
    }
    if (finding.record) finding.record = {finding.headline, "", finding.record->timestamp};
    if (known < errors_kept) suspects.push_back(std::move(finding));
  }

  void add(Absence other) {
    const auto lead = [](const Absence& each) { return std::pair(each.may_be_waiting, each.collectives); };
    if (!absence || lead(other) < lead(*absence)) absence = std::move(other);
  }
};

}  // namespace idistrun::membership
