// What one worker's end says about the cause of a failure.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "launcher/diagnosis/last_words.hpp"

namespace idistrun::diagnosis {

struct LeftBehind {
  std::string error_file;
  std::string stderr_tail;
  std::string stdout_tail;
  bool recent = false;  // its stderr grew a short while ago
};

// All that the agent saw of a worker.
struct Observation {
  int rank = 0;
  int pid = 0;
  int exit_code = 0;
  int signal = 0;
  bool dumped_core = false;
  bool out_of_memory = false;  // by the kernel's counters
  std::string start_error;     // with the launcher's exit code for it in exit_code

  int stop_signal = 0;  // that it had been sent when it ended
  bool killed = false;  // by the launcher
  std::optional<std::chrono::milliseconds> grace_missed;

  bool notified = false;            // the launcher had passed on the signal that ended it
  bool was_asked_to_pause = false;  // by SIGUSR1
  int notice = 0;                   // the last signal to all workers that was not to end them
  bool stdout_hidden = false;
  bool left_mpi = false;     // it ended between MPI_Init and MPI_Finalize
  bool aborted_mpi = false;  // exit_code is then the one that it asked for

  LeftBehind at_exit;
  LeftBehind at_stop;
  std::string log;  // the path of its stderr, if that went to a file
};

enum class Cause {
  none,
  could_not_start,
  foreign_signal,
  own_error,
  error_before_stop,  // it had raised, and was slow to exit
  communication,
  killed_after_stop,
  failed_after_stop,
  ended_by_stop,
  // These numbers travel between nodes, so new ones go last.
  hung,               // found while it still ran
  paused_after_stop,  // it exited with stop_request::exit_code, as did the next
  paused_on_request,  // of a signal that was not the launcher's order to stop
  ended_by_request,   // SIGUSR1 came before it had a handler, or before it was started
  watchdog,           // as hung, but by one of torchrun's watchdogs, which allow no restart
};

// Whether there is no point in waiting for a better suspect.
constexpr bool is_certain(Cause cause) {
  return cause == Cause::hung || cause == Cause::watchdog || (cause != Cause::none && cause < Cause::communication);
}

// Whether the other workers should be stopped. After a pause they need not be, and may still be saving.
constexpr bool is_failure(Cause cause) { return cause != Cause::none && cause != Cause::paused_on_request; }

constexpr bool is_pause(Cause cause) { return cause == Cause::paused_after_stop || cause == Cause::paused_on_request; }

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
  std::optional<Record> record;
  std::string log;
  std::string host;  // if it is not that of the node whose evidence this is
};

Finding examine(const Observation& seen);

}  // namespace idistrun::diagnosis
