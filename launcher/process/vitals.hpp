// What /proc says of a running process, and how to get a signal to it without disturbing it.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>

namespace idistrun::process {

struct Vitals {
  pid_t pid = 0;
  char state = 0;  // as ps shows it
  pid_t parent = 0;
  pid_t group = 0;
  pid_t session = 0;
  pid_t foreground_group = 0;  // of its terminal; -1 if it has none
  std::uint64_t birth = 0;     // with the pid, this names one process for good
  double cpu_seconds = 0;      // with the children that it has waited for
  std::int64_t resident_bytes = 0;
  std::uint64_t handled_signals = 0;  // caught, or blocked as for sigwait

  bool is_stopped() const { return state == 'T' || state == 't'; }
  // Whether it catches the signal, or waits for it.
  bool handles(int signal) const;
};

// Nothing if it has ended. A zombie counts as ended, unless it is asked for.
std::optional<Vitals> read_vitals(pid_t pid, bool or_zombie = false);

// Counters that show work which takes little processor time. 0 where the kernel does not tell.
struct Effort {
  double bytes_read = 0;
  double bytes_written = 0;
  double wakeups = 0;  // of its main thread
};
Effort read_effort(pid_t pid);

std::string process_name(pid_t pid);
// The name of its executable file, which for a script is the interpreter's.
std::string program_name(pid_t pid);

// The inode of the pipe or FIFO behind one of its descriptors. 0 for anything else.
std::uint64_t pipe_behind(pid_t pid, int descriptor);

// Whether the main thread would run a handler for it now.
bool would_catch(pid_t pid, int signal);

struct SystemCall {
  std::int64_t number = -1;  // -1 if the thread is in none
  std::uint64_t stack_pointer = 0;
  std::uint64_t program_counter = 0;
  std::string text;  // with the arguments; empty if the thread is in none
};

// Of the main thread. Nothing if a signal might end a call early that its handler cannot resume.
std::optional<SystemCall> interruptible_call(pid_t pid);

// Whether the main thread is in a pause or a relative sleep, which any handled signal ends for good.
bool would_wake(pid_t pid);

void signal_main_thread(pid_t pid, int signal);

}  // namespace idistrun::process
