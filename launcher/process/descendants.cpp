#include "launcher/process/descendants.hpp"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <map>

namespace idistrun::process {
namespace {

std::map<pid_t, std::vector<Vitals>> processes_by_parent() {
  std::map<pid_t, std::vector<Vitals>> children;
  std::error_code error;
  // The /proc of another PID namespace would name other people's processes by our numbers.
  if (std::filesystem::read_symlink("/proc/self", error) != std::to_string(getpid())) return children;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end; entry.increment(error)) {
    const auto pid = static_cast<pid_t>(std::strtol(entry->path().filename().c_str(), nullptr, 10));
    const auto process = pid > 0 ? read_vitals(pid, /*or_zombie=*/true) : std::nullopt;
    if (process) children[process->parent].push_back(*process);
  }
  return children;
}

double seconds(const timeval& time) {
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_usec) / 1e6;
}

}  // namespace

std::vector<Vitals> descendants(const Spare& spare) {
  if (!has_children()) return {};
  auto children = processes_by_parent();
  std::vector<Vitals> found = std::move(children[getpid()]);
  if (spare) std::erase_if(found, spare);
  for (std::size_t i = 0; i < found.size(); ++i) {
    if (const auto below = children.extract(found[i].pid)) {
      found.insert(found.end(), below.mapped().begin(), below.mapped().end());
    }
  }
  return found;
}

bool has_children() {
  siginfo_t info{};
  return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

std::optional<Exit> reap_one() {
  int status = 0;
  rusage usage{};
  const pid_t pid = wait4(-1, &status, WNOHANG, &usage);
  if (pid <= 0) return std::nullopt;
  return Exit{.pid = pid,
              .code = WIFEXITED(status) ? WEXITSTATUS(status) : 0,
              .signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0,
              .dumped_core = WIFSIGNALED(status) && WCOREDUMP(status),
              .cpu_seconds = seconds(usage.ru_utime) + seconds(usage.ru_stime),
              .peak_memory_bytes = usage.ru_maxrss * 1024};
}

std::vector<Vitals> kill_descendants(std::chrono::seconds timeout, const Spare& spare) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  sigset_t child_ended;
  sigemptyset(&child_ended);
  sigaddset(&child_ended, SIGCHLD);
  while (true) {
    while (reap_one()) {
    }
    // One that forks between the listing and the kill shows up in the next round.
    auto left = descendants(spare);
    if (left.empty() || std::chrono::steady_clock::now() >= deadline) return left;
    for (const Vitals& process : left) kill(process.pid, SIGKILL);
    const timespec longest{.tv_sec = 1};
    sigtimedwait(&child_ended, nullptr, &longest);
  }
}

bool is_in_background(pid_t pid) {
  const auto process = read_vitals(pid);
  return process && process->foreground_group > 0 && process->foreground_group != process->group;
}

bool handles_signal(pid_t pid, int signal) {
  const auto process = read_vitals(pid, /*or_zombie=*/true);
  return process && process->handles(signal);
}

std::string name_processes(const std::vector<Vitals>& processes) {
  constexpr std::size_t most_named = 8;
  std::string names;
  for (std::size_t i = 0; i < std::min(processes.size(), most_named); ++i) {
    const pid_t pid = processes[i].pid;
    names += (i == 0 ? "" : ", ") + process_name(pid) + " (pid " + std::to_string(pid) + ")";
  }
  if (processes.size() > most_named) names += " and " + std::to_string(processes.size() - most_named) + " more";
  return names;
}

}  // namespace idistrun::process
