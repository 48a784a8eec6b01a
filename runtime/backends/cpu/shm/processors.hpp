// How much processor this process may use, which decides whether waiting by spinning pays.
#pragma once

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <limits>
#include <span>
#include <string>

namespace idist::detail::shm {

inline constexpr double unlimited = std::numeric_limits<double>::infinity();

// "max" and -1 both stand for no quota.
inline double quota_in(const std::filesystem::path& folder) {
  double runtime = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> runtime >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> runtime;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  return runtime > 0 && period > 0 ? runtime / period : unlimited;
}

inline double tightest_quota() {
  double quota = unlimited;
  std::ifstream groups("/proc/self/cgroup");
  // Lines read "0::/path" in version 2, and "4:cpu,cpuacct:/path" in version 1.
  for (std::string number, controllers, path;
       std::getline(groups, number, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    std::filesystem::path folder = "/sys/fs/cgroup/" + controllers;
    quota = std::min(quota, quota_in(folder));
    for (const auto& part : std::filesystem::path(path).relative_path())
      quota = std::min(quota, quota_in(folder /= part));
  }
  return quota;
}

struct Processors {
  cpu_set_t allowed;
  // The tightest quota of its control groups, in cores. Infinite if there is none.
  double quota;

  static Processors of_this_process() {
    Processors own{.quota = tightest_quota()};
    // It fails on a machine with more processors than the set has bits.
    if (::sched_getaffinity(0, sizeof own.allowed, &own.allowed) != 0)
      std::memset(&own.allowed, 0xff, sizeof own.allowed);
    return own;
  }
};

// Whether each of these processes can run all the time.
inline bool has_a_core_each(std::span<const Processors> processes) {
  cpu_set_t all{};
  double quota = unlimited;
  for (const Processors& one : processes) {
    CPU_OR(&all, &all, &one.allowed);
    quota = std::min(quota, one.quota);
  }
  return std::min<double>(CPU_COUNT(&all), quota) >= static_cast<double>(processes.size());
}

}  // namespace idist::detail::shm
