#include "launcher/machine/hardware.hpp"

#include <dlfcn.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <filesystem>

#include "launcher/process/descriptor.hpp"

namespace idistrun::machine {
namespace {

namespace fs = std::filesystem;

constexpr int most_cpus = 16 * CPU_SETSIZE;

std::vector<fs::path> entries(const fs::path& folder, std::string_view prefix) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    if (entry->path().filename().string().starts_with(prefix)) found.push_back(entry->path());
  }
  return found;
}

// Of a list such as "4-7,12", the first: a name for the group that is the same for all its members.
std::optional<int> first_number(const std::string& text) {
  return cli::parse_integer(text.substr(0, text.find_first_not_of("0123456789")), 0, INT_MAX);
}

std::optional<int> first_number_in(const fs::path& file) { return first_number(process::peek_file(file)); }

job::Cpu describe_cpu(int id) {
  const fs::path folder = "/sys/devices/system/cpu/cpu" + std::to_string(id);
  const auto nodes = entries(folder, "node");
  job::Cpu cpu{.id = id,
               .core = first_number_in(folder / "topology/thread_siblings_list").value_or(id),
               .numa_node = nodes.empty() ? 0 : first_number(nodes.front().filename().string().substr(4)).value_or(0),
               .socket = first_number_in(folder / "topology/physical_package_id").value_or(0)};
  int highest_level = 0;
  for (const fs::path& cache : entries(folder / "cache", "index")) {
    if (const int level = first_number_in(cache / "level").value_or(0); level > highest_level) {
      highest_level = level;
      cpu.cache = first_number_in(cache / "shared_cpu_list").value_or(0);
    }
  }
  return cpu;
}

// The driver applies CUDA_VISIBLE_DEVICES, cgroups and MIG itself. One PCI address a line.
std::string ask_cuda_driver() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return {};
  const auto init = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto get_count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  const auto get_address = reinterpret_cast<int (*)(char*, int, int)>(dlsym(driver, "cuDeviceGetPCIBusId"));
  int count = 0;
  if (!init || !get_count || !get_address || init(0) != 0 || get_count(&count) != 0) return {};
  std::string lines;
  for (int device = 0; device < count; ++device) {
    std::array<char, 32> address{};
    lines += get_address(address.data(), address.size() - 1, device) == 0 ? address.data() : "unknown";
    lines += '\n';
  }
  return lines;
}

// In a child, since the driver starts threads and maps memory that a launcher must not keep.
std::vector<job::Device> nvidia_gpus(const cli::Environment& environment) {
  process::Pipe answer = process::open_pipe();
  const pid_t pid = fork();
  if (pid < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid == 0) {
    for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
    const std::string lines = ask_cuda_driver();
    _exit(write(answer.write_end.get(), lines.data(), lines.size()) < 0 ? 1 : 0);
  }
  answer.write_end = {};
  std::string lines = process::read_to_end(answer.read_end.get(), 65536);
  waitpid(pid, nullptr, 0);
  std::ranges::transform(lines, lines.begin(), [](unsigned char c) { return std::tolower(c); });
  std::vector<job::Device> devices;
  for (const std::string& address : cli::split(cli::trimmed(lines), '\n')) {
    devices.push_back({first_number_in("/sys/bus/pci/devices/" + address + "/numa_node")});
  }
  return devices;
}

std::vector<job::Device> masked(std::size_t count, const cli::Environment& environment,
                                std::initializer_list<const char*> masks) {
  for (const char* mask : masks) {
    if (const auto list = environment.find(mask); list != environment.end()) {
      count = std::min(count, cli::split(list->second, ',').size());
    }
  }
  return std::vector<job::Device>(count);
}

}  // namespace

std::vector<job::Cpu> allowed_cpus() {
  std::array<cpu_set_t, most_cpus / CPU_SETSIZE> mask{};
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "sched_getaffinity");
  }
  std::vector<job::Cpu> cpus;
  for (int id = 0; id < most_cpus; ++id) {
    if (CPU_ISSET(id % CPU_SETSIZE, &mask[id / CPU_SETSIZE])) cpus.push_back(describe_cpu(id));
  }
  return cpus;
}

std::vector<job::Device> visible_gpus(const cli::Environment& environment) {
  if (auto devices = nvidia_gpus(environment); !devices.empty()) return devices;
  const auto count = std::ranges::count_if(entries("/sys/class/kfd/kfd/topology/nodes", ""),
                                           [](const fs::path& node) { return first_number_in(node / "gpu_id") > 0; });
  return masked(count, environment, {"ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"});
}

std::vector<job::Device> visible_xpus(const cli::Environment& environment) {
  // The graphics of a desktop CPU always sit at this PCI address, and must not make `auto` mean one worker.
  const auto count = std::ranges::count_if(entries("/sys/class/drm", "renderD"), [](const fs::path& node) {
    std::error_code ignored;
    return process::peek_file(node / "device/vendor").starts_with("0x8086") &&
           fs::read_symlink(node / "device", ignored).filename() != "0000:00:02.0";
  });
  return masked(count, environment, {"ZE_AFFINITY_MASK"});
}

}  // namespace idistrun::machine
