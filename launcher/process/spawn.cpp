#include "launcher/process/spawn.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <boost/system/system_error.hpp>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstring>

#include "launcher/process/descriptor.hpp"
#include "launcher/process/time_slice.hpp"

#ifndef SYS_close_range
#define SYS_close_range 436  // on every architecture
#endif

namespace idistrun::process {
namespace {

constexpr int fourth_descriptor = 3;
constexpr int report_descriptor = 4;

struct Failure {
  int error;
  bool in_exec;
};

// All that the child needs. It runs in our memory, beside our threads, so it may make nothing but system calls.
struct Preparation {
  std::vector<char*> arguments;
  std::vector<char*> environment;
  std::vector<cpu_set_t> cpus;
  int descriptor_end = 0;  // only where the kernel lacks close_range
  pid_t parent = getpid();
  // The child's only write. If it shares our memory, this is final when vfork returns.
  mutable volatile bool has_run_exec = false;
};

std::vector<char*> pointers_to(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

int descriptor_table_size() {
  const std::string status = peek_file("/proc/self/status");
  const auto field = status.find("FDSize:");
  return static_cast<int>(field == std::string::npos
                              ? sysconf(_SC_OPEN_MAX)
                              : std::strtol(&status[field + std::strlen("FDSize:")], nullptr, 10));
}

Preparation prepare(const Command& command) {
  Preparation ready{pointers_to(command.arguments), pointers_to(command.environment)};
  if (!command.cpus.empty()) ready.cpus.resize(std::ranges::max(command.cpus) / CPU_SETSIZE + 1);
  for (const int cpu : command.cpus) CPU_SET(cpu % CPU_SETSIZE, &ready.cpus[cpu / CPU_SETSIZE]);
  static const bool has_close_range = syscall(SYS_close_range, UINT_MAX, UINT_MAX, 0) == 0;
  if (!has_close_range) ready.descriptor_end = descriptor_table_size();
  return ready;
}

// Either of the two may sit in the other's place.
bool move_beside_streams(int fourth, int& report) {
  if (report <= report_descriptor) report = fcntl(report, F_DUPFD_CLOEXEC, report_descriptor + 1);
  if (fourth < 0) close(fourth_descriptor);
  if (fourth >= 0 && (dup2(fourth, fourth_descriptor) < 0 || fcntl(fourth_descriptor, F_SETFD, 0) < 0)) return false;
  if (dup3(report, report_descriptor, O_CLOEXEC) < 0) return false;
  report = report_descriptor;
  return true;
}

[[noreturn]] void become(const Command& command, const Preparation& ready, int report) {
  Failure failure{0, false};
  sigset_t none;
  sigemptyset(&none);
  if (setsid() >= 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 &&
      getppid() == ready.parent &&  // or it died before the line above
      dup2(command.input, STDIN_FILENO) >= 0 && dup2(command.output, STDOUT_FILENO) >= 0 &&
      dup2(command.error, STDERR_FILENO) >= 0 &&
      (ready.cpus.empty() || sched_setaffinity(0, ready.cpus.size() * sizeof(cpu_set_t), ready.cpus.data()) == 0) &&
      move_beside_streams(command.fourth, report)) {
    if (ready.descriptor_end == 0) syscall(SYS_close_range, report + 1, UINT_MAX, 0);
    for (int number = report + 1; number < ready.descriptor_end; ++number) close(number);
    setrlimit(RLIMIT_NOFILE, &command.open_files);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    TimeSlice::restore();
    ready.has_run_exec = true;
    execve(command.executable.c_str(), ready.arguments.data(), ready.environment.data());
    ready.has_run_exec = false;
    failure.in_exec = true;
  }
  failure.error = errno;
  _exit(write(report, &failure, sizeof failure) < 0 ? 126 : 127);
}

// Unlike fork, this costs the same however much memory we hold. The child borrows this function's frame, so nothing
// else may live in it. It could also run a signal handler of ours, but the launcher has none.
[[gnu::noinline]] pid_t start_child(const Command& command, const Preparation& ready, int report) {
  const pid_t pid = vfork();  // NOLINT(bugprone-unsafe-functions): posix_spawn cannot set limits or a death signal
  if (pid == 0) become(command, ready, report);
  return pid;
}

}  // namespace

rlimit raise_open_file_limit(int expected) {
  rlimit old{};
  getrlimit(RLIMIT_NOFILE, &old);
  const rlimit raised{old.rlim_max, old.rlim_max};
  setrlimit(RLIMIT_NOFILE, &raised);
  const int highest = static_cast<int>(std::min<rlim_t>(expected, old.rlim_max - 1));
  if (const int spare = fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, highest); spare >= 0) close(spare);
  return old;
}

pid_t spawn(const Command& command) {
  // A failure cannot come back through memory, since emulators and TSan turn vfork into fork.
  Pipe report = open_pipe();
  const Preparation ready = prepare(command);
  const pid_t pid = start_child(command, ready, report.write_end.get());
  if (pid < 0) throw std::system_error(errno, std::generic_category(), "fork");

  // The pipe closes only later, and to wait for that would cost another turn on a core.
  if (ready.has_run_exec) return pid;
  report.write_end = {};
  Failure failure{};
  const std::string bytes = read_to_end(report.read_end.get(), sizeof failure);
  if (bytes.size() < sizeof failure) return pid;
  std::memcpy(&failure, bytes.data(), sizeof failure);
  waitpid(pid, nullptr, 0);
  if (failure.in_exec) throw ExecError(failure.error, std::generic_category(), "exec");
  throw std::system_error(failure.error, std::generic_category(), "preparing the process");
}

std::string explain_shortage(const std::error_code& error) {
  switch (error.value()) {
    case EMFILE:
      return "the launcher has run out of open files; raise the hard limit (ulimit -Hn) to 8 for each worker or more";
    case ENFILE:
      return "the machine has run out of open files; raise fs.file-max";
    case EAGAIN:
      return "no more processes or threads can be started; raise the limit (ulimit -u, or the cgroup's pids.max)";
    case ENOMEM:
      return "there is not enough memory to start a process";
    default:
      return error.message();
  }
}

std::string explain(const std::exception& error) {
  if (const auto* system = dynamic_cast<const std::system_error*>(&error)) return explain_shortage(system->code());
  if (const auto* system = dynamic_cast<const boost::system::system_error*>(&error)) {
    return explain_shortage(system->code());
  }
  return error.what();
}

}  // namespace idistrun::process
