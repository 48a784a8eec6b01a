#include "launcher/diagnosis/finding.hpp"

#include <fmt/format.h>

#include "runtime/base/exit_codes.hpp"
#include "runtime/base/signal_names.hpp"
#include "runtime/base/stop_request.hpp"
#include "runtime/base/variables.hpp"

namespace idistrun::diagnosis {
namespace {

using idist::signal_name;

LastWords last_words(const LeftBehind& left, bool ended_like_python) {
  if (const auto record = parse_record(left.error_file)) return read_record(*record);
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
  if (const auto record = parse_record(seen.at_exit.error_file)) {
    for (const int signal : {SIGTERM, SIGUSR1}) {
      if (record->message == idist::stop_request::record(signal)) return signal;
    }
  }
  return seen.notice;
}

Cause cause_of(const Observation& seen, const LastWords& words) {
  if (seen.stop_signal == 0 || seen.out_of_memory) {
    // abort() is how a C++ exception, or NCCL's watchdog, ends a process.
    if ((seen.signal != 0 && seen.signal != SIGABRT) || seen.out_of_memory) return Cause::foreign_signal;
    return words.is_communication ? Cause::communication : Cause::own_error;
  }
  const LastWords earlier = last_words(seen.at_stop, false);
  if ((earlier.is_uncaught || (earlier.is_exception && seen.at_stop.recent)) && !earlier.is_communication) {
    return Cause::error_before_stop;
  }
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
                  .log = seen.log};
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
  if (seen.exit_code == 0 && seen.signal == 0) {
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

  const LastWords words = last_words(seen.at_exit, seen.exit_code == 1);
  finding.cause = cause_of(seen, words);
  finding.what = how_it_ended(seen);
  finding.lines = words.lines;
  if (words.lines.empty() && seen.stdout_hidden && finding.cause == Cause::own_error) {
    finding.lines = read_output(seen.at_exit.stdout_tail, seen.exit_code == 1).lines;
  }
  if (seen.at_exit.stderr_tail.find(idist::variables::open_mpi_refusal) != std::string::npos) {
    finding.lines = {"it uses Open MPI, which idistrun cannot start; use mpirun or srun, or a build on MPICH",
                     "if each worker is meant to be an MPI job of its own, add --no-pmi"};
  }
  finding.record = parse_record(seen.at_exit.error_file);
  if (finding.cause == Cause::error_before_stop) {
    finding.what = "raised an error, and was still running when the job was stopped";
    finding.lines = last_words(seen.at_stop, false).lines;
  }
  // What it happened to be printing has nothing to do with our signal.
  if (finding.cause == Cause::ended_by_stop) finding.lines.clear();
  return finding;
}

}  // namespace idistrun::diagnosis
