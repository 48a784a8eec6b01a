// What one worker's end says about the cause of a failure.
#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "launcher/diagnosis/last_words.hpp"
#include "rendezvous/protocol/evidence.hpp"

namespace idistrun::diagnosis {

using membership::Absence, membership::Cause, membership::Evidence, membership::Finding;
using membership::is_certain, membership::is_failure, membership::is_pause;

struct LeftBehind {
  std::string error_file;
  std::string stderr_tail;
  std::string stdout_tail;
  bool recent = false;  // its stderr grew a short while ago
  Testimony told;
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

Finding examine(const Observation& seen);

// Of a worker that was stopped, if others may have been waiting for it.
std::optional<Absence> absence_of(const Observation& seen);

Finding left_early(int rank, const std::string& host);

}  // namespace idistrun::diagnosis
