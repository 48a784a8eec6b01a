#include "launcher/process/vitals.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <iterator>
#include <sstream>
#include <vector>

#include "launcher/process/descriptor.hpp"

namespace idistrun::process {
namespace {

std::string proc_file(pid_t pid, const char* name) { return peek_file("/proc/" + std::to_string(pid) + "/" + name); }

std::vector<std::string> words_in(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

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
  // As proc(5) numbers them.
  enum Field { state = 3, parent, session = 6, first_time = 14, last_time = 17, birth = 22, resident = 24 };
  const std::string stat = proc_file(pid, "stat");
  const auto fields = words_in(stat.substr(stat.rfind(')') + 1));  // the name may hold anything
  if (fields.size() <= resident - state || fields[0] == "Z") return std::nullopt;
  const auto number = [&](int field) { return std::strtoll(fields[field - state].c_str(), nullptr, 10); };
  long long ticks = 0;
  for (int field = first_time; field <= last_time; ++field) ticks += number(field);
  return Vitals{.state = fields[0][0],
                .parent = static_cast<pid_t>(number(parent)),
                .session = static_cast<pid_t>(number(session)),
                .birth = static_cast<std::uint64_t>(number(birth)),
                .cpu_seconds = static_cast<double>(ticks) / static_cast<double>(sysconf(_SC_CLK_TCK)),
                .resident_bytes = number(resident) * sysconf(_SC_PAGESIZE)};
}

bool would_catch(pid_t pid, int signal) {
  const std::string status = proc_file(pid, "status");
  const auto is_in = [&](const char* mask) {
    const auto field = status.find(mask);
    return field != std::string::npos &&
           (std::strtoull(&status[field + std::strlen(mask)], nullptr, 16) >> (signal - 1) & 1) != 0;
  };
  // While it sits in sigwait, a thread shows the signals that it would take that way as unblocked.
  return is_in("\nSigCgt:") && !is_in("\nSigBlk:") && !is_in("\nSigPnd:") &&
         proc_file(pid, "wchan").find("sigtimedwait") == std::string::npos;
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
