#include "launcher/process/vitals.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iterator>
#include <sstream>
#include <vector>

#include "launcher/process/descriptor.hpp"

namespace idistrun::process {
namespace {

// Empty once the process has ended.
std::string proc_file(pid_t pid, const char* name) { return peek_file("/proc/" + std::to_string(pid) + "/" + name); }

std::vector<std::string> words_in(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

// While it does, its masks show the signals that it waits for as unblocked.
bool sits_in_sigwait(pid_t pid) { return proc_file(pid, "wchan").find("sigtimedwait") != std::string::npos; }

bool can_be_resumed(std::int64_t call) {
#ifdef __x86_64__
  // The kernel forgets what that one continues once a handler has run.
  return call != SYS_restart_syscall;
#else
  return call < 0 || call == SYS_futex || call == SYS_read || call == SYS_write || call == SYS_openat;
#endif
}

}  // namespace

bool Vitals::handles(int signal) const { return (handled_signals >> (signal - 1) & 1) != 0 || sits_in_sigwait(pid); }

std::optional<Vitals> read_vitals(pid_t pid, bool or_zombie) {
  // As proc(5) numbers them. The four times are in user and system mode, its own and then its children's.
  constexpr int state = 3, parent = 4, group = 5, session = 6, foreground_group = 8, times = 14, birth = 22,
                resident = 24, blocked = 32, ignored = 33, caught = 34;
  const std::string text = proc_file(pid, "stat");
  const auto fields = words_in(text.substr(text.rfind(')') + 1));  // the name may hold anything
  if (fields.size() <= caught - state || (fields[0] == "Z" && !or_zombie)) return std::nullopt;
  const auto number = [&](int field) { return std::strtoull(fields[field - state].c_str(), nullptr, 10); };
  const auto ticks = number(times) + number(times + 1) + number(times + 2) + number(times + 3);
  return Vitals{.pid = pid,
                .state = fields[0][0],
                .parent = static_cast<pid_t>(number(parent)),
                .group = static_cast<pid_t>(number(group)),
                .session = static_cast<pid_t>(number(session)),
                .foreground_group = static_cast<pid_t>(number(foreground_group)),
                .birth = number(birth),
                .cpu_seconds = static_cast<double>(ticks) / static_cast<double>(sysconf(_SC_CLK_TCK)),
                .resident_bytes = static_cast<std::int64_t>(number(resident)) * sysconf(_SC_PAGESIZE),
                .handled_signals = (number(blocked) | number(caught)) & ~number(ignored)};
}

Effort read_effort(pid_t pid) {
  const std::string text = proc_file(pid, "io") + proc_file(pid, "status");
  const auto number = [&](const char* name) {
    const auto field = text.find(name);
    return field == std::string::npos ? 0 : std::strtod(&text[field + std::strlen(name)], nullptr);
  };
  return {number("rchar:"), number("wchar:"), number("\nvoluntary_ctxt_switches:")};
}

std::string program_name(pid_t pid) {
  std::error_code ignored;
  const std::string name = std::filesystem::read_symlink("/proc/" + std::to_string(pid) + "/exe", ignored).filename();
  return name.substr(0, name.rfind(" (deleted)"));
}

std::string process_name(pid_t pid) {
  const std::string name = proc_file(pid, "comm");
  return name.substr(0, name.find('\n'));
}

std::uint64_t pipe_behind(pid_t pid, int descriptor) {
  const std::string path = "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(descriptor);
  // A log file's server may be stuck, and must not be asked.
  struct statx file{};
  const bool is_known = statx(AT_FDCWD, path.c_str(), AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO, &file) == 0;
  return is_known && S_ISFIFO(file.stx_mode) ? file.stx_ino : 0;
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
