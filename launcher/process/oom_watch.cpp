#include "launcher/process/oom_watch.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <sstream>

#include "launcher/process/descriptor.hpp"

namespace idistrun::process {
namespace {

constexpr long no_counter = -1;
constexpr const char* machine_file = "/proc/vmstat";

long kills_in(const std::string& path) {
  const std::string text = "\n" + peek_file(path), field = "\noom_kill ";
  const auto found = text.find(field);
  return found == std::string::npos ? no_counter : std::strtol(&text[found + field.size()], nullptr, 10);
}

// Goes up from our own cgroup, whose folder a container may hide and whose memory controller may be off.
std::string nearest_counter(const std::string& mount, std::filesystem::path group, const char* name) {
  for (;; group = group.parent_path()) {
    std::string file = mount + (group / name).string();
    if (kills_in(file) != no_counter) return file;
    if (!group.has_relative_path()) return {};
  }
}

std::string cgroup_counter() {
  std::istringstream lines(peek_file("/proc/self/cgroup"));
  std::string file;
  for (std::string line; file.empty() && std::getline(lines, line);) {
    const std::string group = line.substr(line.find(":/") + 1);
    if (line.find(":memory:") != std::string::npos) {
      file = nearest_counter("/sys/fs/cgroup/memory", group, "memory.oom_control");
    }
    if (line.starts_with("0::")) file = nearest_counter("/sys/fs/cgroup", group, "memory.events");
  }
  return file;
}

bool kernel_log_names(pid_t killed) {
  const Descriptor log(open("/dev/kmsg", O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (!log) return false;
  const std::string wanted = "Killed process " + std::to_string(killed) + " ";
  std::array<char, 8192> record;
  while (true) {
    const ssize_t size = read(log.get(), record.data(), record.size());
    if (size <= 0 && (size == 0 || errno != EPIPE)) return false;  // EPIPE only says that old records are gone
    if (size > 0 && std::string_view(record.data(), size).find(wanted) != std::string_view::npos) return true;
  }
}

}  // namespace

OomWatch::OomWatch()
    : cgroup_file_(cgroup_counter()), cgroup_kills_(kills_in(cgroup_file_)), machine_kills_(kills_in(machine_file)) {}

bool OomWatch::accounts_for(pid_t killed) const {
  if (kills_in(cgroup_file_) > cgroup_kills_) return true;
  // The machine's counter also counts other jobs, so where ours has its own, it takes the kernel's log to be sure
  // that a worker was killed in a cgroup that it had moved to.
  return kills_in(machine_file) > machine_kills_ && (cgroup_file_.empty() || kernel_log_names(killed));
}

}  // namespace idistrun::process
