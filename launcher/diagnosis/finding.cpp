#include "launcher/diagnosis/finding.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/diagnosis/whereabouts.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/signal_names.hpp"
#include "runtime/base/stop_request.hpp"

namespace idistrun::diagnosis {
namespace {

using idist::signal_name;

// In seconds. A rank that was seen in one call for this long was waiting, and not just passing through.
constexpr double least_wait = 1;
// A little under the time that the coordinator waits for a better suspect, which a stuck rank spends idle too.
constexpr double least_absence = 4;

// The signal, if the error file says only that the worker has stopped on request. Else 0.
int recorded_request(const LeftBehind& left) {
  const auto record = parse_record(left.error_file);
  for (const int signal : {SIGTERM, SIGUSR1}) {
    if (record && record->message == idist::stop_request::record(signal)) return signal;
  }
  return 0;
}

LastWords last_words(const LeftBehind& left, bool ended_like_python) {
  if (left.told.exception) return read_exception(*left.told.exception);
  if (const auto record = parse_record(left.error_file); record && recorded_request(left) == 0)
    return read_record(*record);
  LastWords words = read_output(left.stderr_tail, ended_like_python);
  // A wrapper script may send stderr there.
  if (LastWords printed = read_output(left.stdout_tail, false);
      !words.is_exception && printed.is_exception && (printed.is_uncaught || words.lines.empty())) {
    return printed;
  }
  return words;
}

std::string how_it_ended(const Observation& seen) {
  constexpr const char* memory = "the kernel counted an out-of-memory kill; use less memory, or raise the job's limit";
  if (seen.aborted_mpi) return fmt::format("called MPI_Abort, or had a fatal MPI error, with code {}", seen.exit_code);
  if (seen.signal == 0) {
    return fmt::format("exited with code {}{}{}", seen.exit_code, seen.out_of_memory ? ": " : "",
                       seen.out_of_memory ? memory : "");
  }
  if (seen.signal == SIGKILL && seen.killed) {
    if (!seen.grace_missed) return "was killed by the launcher with SIGKILL, at the second Ctrl-C";
    return fmt::format("was killed by the launcher with SIGKILL, {:g} s after {}; --shutdown-timeout gives it longer",
                       std::chrono::duration<double>(*seen.grace_missed).count(), signal_name(seen.stop_signal));
  }
  if (seen.out_of_memory) return fmt::format("was killed by SIGKILL: {}", memory);
  if (seen.notified) {
    return fmt::format("was killed by {}, which the launcher passed on and it has no handler for",
                       signal_name(seen.signal));
  }
  const bool is_fault = seen.signal == SIGSEGV || seen.signal == SIGABRT || seen.signal == SIGBUS ||
                        seen.signal == SIGFPE || seen.signal == SIGILL;
  const char* origin = is_fault || seen.stop_signal != 0 ? "" : " from outside: the launcher did not send it";
  return fmt::format("was killed by {}{}{}", signal_name(seen.signal), origin,
                     seen.dumped_core ? " (core dumped)" : "");
}

// The signal that a worker has answered with the exit code for a pause, or 0.
int request_behind(const Observation& seen) {
  if (seen.exit_code != idist::stop_request::exit_code || seen.aborted_mpi) return 0;
  if (seen.stop_signal != 0) return seen.stop_signal;
  const int recorded = recorded_request(seen.at_exit);
  return recorded != 0 ? recorded : seen.notice;
}

// A shell reports the death of its child as an exit code.
bool died_of(const Observation& seen, int signal) {
  return seen.signal == signal || seen.exit_code == idist::exit_codes::of_signal(signal);
}

// NCCL's watchdog aborts a process whose collective does not end, in other words with each release. It also reports
// the GPU's own errors.
bool aborted_while_waiting(const Observation& seen, const LastWords& words) {
  const auto is_of_gpu = [](const std::string& line) { return line.find("CUDA error") != std::string::npos; };
  return died_of(seen, SIGABRT) && !words.is_uncaught && seen.at_exit.told.state.waited >= least_wait &&
         std::ranges::none_of(words.lines, is_of_gpu);
}

bool had_raised(const Observation& seen) {
  const LastWords earlier = last_words(seen.at_stop, false);
  return (earlier.is_uncaught || (earlier.is_exception && seen.at_stop.recent)) && !earlier.is_communication;
}

void add_words(Finding& finding, const LastWords& words, const Testimony& told) {
  finding.lines = words.lines;
  finding.headline = words.headline;
  finding.named = ranks_named_in(words);
  finding.raised_at = told.exception ? told.exception->microseconds : 0;
  finding.was_caught = told.exception && told.exception->was_caught;
  if (finding.cause != Cause::communication) return;
  finding.timed_out = words.timed_out;
  finding.has_own_origin = words.has_own_origin;
  finding.collectives = told.state.said.collectives;
  if (told.state.waited >= least_wait) finding.stall = duration_of(told.state.waited);
}

Cause cause_of(const Observation& seen, const LastWords& words) {
  if (seen.stop_signal == 0 || seen.out_of_memory) {
    // abort() is how a C++ exception, or NCCL's watchdog, ends a process. After an exception, a crash is only untidy.
    const bool is_teardown = seen.signal == SIGABRT || (seen.signal == SIGSEGV && seen.at_exit.told.exception);
    if ((seen.signal != 0 && !is_teardown) || seen.out_of_memory) return Cause::foreign_signal;
    return words.is_communication ? Cause::communication : Cause::own_error;
  }
  if (had_raised(seen)) return Cause::error_before_stop;
  if (seen.at_stop.told.exception && words.has_own_origin) return Cause::communication;
  if (seen.killed && seen.signal == SIGKILL) return Cause::killed_after_stop;
  if (seen.signal == seen.stop_signal) return Cause::ended_by_stop;
  return words.is_communication ? Cause::communication : Cause::failed_after_stop;
}

}  // namespace

Finding examine(const Observation& seen) {
  Finding finding{.rank = seen.rank,
                  .pid = seen.pid,
                  .exit_code = seen.exit_code,
                  .signal = seen.signal,
                  .unprompted = seen.stop_signal == 0,
                  .log = seen.log,
                  .step = seen.at_exit.told.step,
                  .out_of_memory = seen.out_of_memory};
  // SLURM may signal a worker before its launcher. A shell reports the death of its child as an exit code.
  if (seen.signal == SIGUSR1 || (seen.was_asked_to_pause && seen.exit_code == idist::exit_codes::of_signal(SIGUSR1))) {
    finding.cause = seen.stop_signal != 0 ? Cause::ended_by_stop : Cause::ended_by_request;
    finding.what = seen.pid == 0 ? "had not started when SIGUSR1 came" : "had no handler for SIGUSR1, and died of it";
    return finding;
  }
  if (!seen.start_error.empty()) {
    finding.cause = Cause::could_not_start;
    finding.what = "did not start: " + seen.start_error;
    return finding;
  }
  if (seen.exit_code == 0 && seen.signal == 0 && seen.at_stop.told.exception && had_raised(seen)) {
    finding.exit_code = 1;  // A handler for our signal has ended it.
  } else if (seen.exit_code == 0 && seen.signal == 0) {
    if (!seen.left_mpi || seen.stop_signal != 0) return finding;
    finding.cause = Cause::own_error;
    finding.exit_code = 1;
    finding.what = "exited with code 0 but without MPI_Finalize, for which the other ranks would wait for ever";
    return finding;
  }

  if (const int request = request_behind(seen)) {
    finding.request = request;
    finding.cause = seen.stop_signal != 0 ? Cause::paused_after_stop : Cause::paused_on_request;
    finding.what = fmt::format("exited with code {} after {}", seen.exit_code, signal_name(request));
    return finding;
  }

  LastWords words = last_words(seen.at_exit, seen.exit_code == 1);
  if (aborted_while_waiting(seen, words)) words.is_communication = words.timed_out = true;
  words.is_communication |= seen.aborted_mpi && has_lost_mpi_peer(seen.at_exit.stderr_tail);
  const bool has_strayed = words.stray && words.stray->rank == seen.rank;
  if (has_strayed) words.is_communication = false;
  finding.cause = cause_of(seen, words);
  finding.what = how_it_ended(seen);
  if (has_strayed) {
    finding.what = words.stray->was_early ? "ended its script long before the other ranks, and so "
                                          : "ran on long after the other ranks had ended, and so ";
    finding.what += how_it_ended(seen);
  }
  add_words(finding, words, seen.at_exit.told);
  if (!words.is_uncaught && (seen.signal != 0 || seen.exit_code > idist::exit_codes::of_signal(0))) {
    const std::string& dump = seen.at_exit.told.crash;
    const std::vector<std::string> stack = read_crash(dump.empty() ? seen.at_exit.stderr_tail : dump);
    finding.lines.insert(finding.lines.end(), stack.begin(), stack.end());
  }
  if (finding.lines.empty() && seen.stdout_hidden && finding.cause == Cause::own_error) {
    finding.lines = read_output(seen.at_exit.stdout_tail, seen.exit_code == 1).lines;
  }
  if (recorded_request(seen.at_exit) == 0) finding.record = parse_record(seen.at_exit.error_file);
  if (finding.cause == Cause::error_before_stop) {
    finding.what = "raised an error, and was still running when the job was stopped";
    add_words(finding, last_words(seen.at_stop, false), seen.at_stop.told);
  }
  // What it happened to be printing has nothing to do with our signal.
  if (finding.cause == Cause::ended_by_stop) finding.lines.clear();
  return finding;
}

std::optional<Absence> absence_of(const Observation& seen) {
  const RankState& state = seen.at_stop.told.state;
  const bool is_queued = state.said.wait.queued;
  const bool waits = state.answered && state.waited > 0 && state.condition != Condition::stopped;
  if (!state.inspected || state.idle < least_absence || (waits && !is_queued) || seen.at_stop.told.exception) {
    return std::nullopt;
  }
  return Absence{seen.rank, state.pid, duration_of(state.idle), state.said.collectives, waits, whereabouts(state)};
}

Finding left_early(int rank, const std::string& host) {
  return {.cause = Cause::left_early,
          .rank = rank,
          .exit_code = 1,
          .what =
              "exited with code 0 while other ranks still needed it; check that all make the same calls, as with "
              "equally many batches",
          .host = host};
}

}  // namespace idistrun::diagnosis
