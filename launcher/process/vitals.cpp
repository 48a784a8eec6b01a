#include "launcher/process/vitals.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "launcher/process/proc_file.hpp"

namespace idistrun::process {
namespace {

bool can_be_resumed(std::int64_t call) {
#ifdef __x86_64__
  // The kernel forgets what that one continues once a handler has run.
  return call != SYS_restart_syscall;
#else
  return call < 0 || call == SYS_futex || call == SYS_read || call == SYS_write || call == SYS_openat;
#endif
}

}  // namespace

std::optional<Vitals> read_vitals(pid_t pid) {
  using enum ProcStat::Field;
  const ProcStat stat(pid);
  if (!stat.exists() || stat.letter() == 'Z') return std::nullopt;
  double ticks = 0;
  for (const auto field : {user_time, system_time, childrens_user_time, childrens_system_time}) {
    ticks += stat.get<double>(field);
  }
  return Vitals{.state = stat.letter(),
                .parent = stat.get<pid_t>(parent),
                .session = stat.get<pid_t>(session),
                .birth = stat.get<std::uint64_t>(birth),
                .cpu_seconds = ticks / static_cast<double>(sysconf(_SC_CLK_TCK)),
                .resident_bytes = stat.get<long>(resident) * sysconf(_SC_PAGESIZE)};
}

bool would_catch(pid_t pid, int signal) {
  const std::string status = proc_file(pid, "status");
  const auto is_in = [&](const char* mask) {
    const auto field = status.find(mask);
    return field != std::string::npos &&
           (std::strtoull(&status[field + std::strlen(mask)], nullptr, 16) >> (signal - 1) & 1) != 0;
  };
  return is_in("\nSigCgt:") && !is_in("\nSigBlk:") && !is_in("\nSigPnd:") && !sits_in_sigwait(pid);
}

std::optional<SystemCall> interruptible_call(pid_t pid) {
  const std::string text = proc_file(pid, "syscall");
  const auto words = words_in(text);
  if (words.size() < 3) {
    // The file needs the right to trace the process. Without that, only one that is computing is safe.
    const auto vitals = read_vitals(pid);
    return text.starts_with("running") || (vitals && vitals->state == 'R') ? std::optional(SystemCall()) : std::nullopt;
  }
  const SystemCall call{std::strtoll(words[0].c_str(), nullptr, 10),
                        std::strtoull(words.rbegin()[1].c_str(), nullptr, 16),
                        std::strtoull(words.back().c_str(), nullptr, 16), text};
  return can_be_resumed(call.number) ? std::optional(call) : std::nullopt;
}

bool would_wake(pid_t pid) {
  const auto words = words_in(proc_file(pid, "syscall"));
  if (words.size() < 3) return false;
  const long number = std::strtol(words[0].c_str(), nullptr, 10);
#ifdef SYS_pause
  if (number == SYS_pause) return true;
#endif
  return number == SYS_rt_sigsuspend || number == SYS_nanosleep || (number == SYS_clock_nanosleep && words[2] == "0x0");
}

void signal_main_thread(pid_t pid, int signal) { syscall(SYS_tgkill, pid, pid, signal); }

}  // namespace idistrun::process
