#include "launcher/machine/this_machine.hpp"

#include <dlfcn.h>
#include <net/if.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/hex.hpp>
#include <boost/uuid/random_generator.hpp>
#include <boost/uuid/uuid_io.hpp>
#include <climits>
#include <cstdlib>
#include <filesystem>

#include "launcher/job/tpu.hpp"
#include "launcher/process/descriptor.hpp"
#include "launcher/process/elf.hpp"
#include "launcher/process/spawn.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/net/framing.hpp"
#include "runtime/base/slurm_lineage.hpp"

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
  const std::string lines = cli::lower_case(process::read_to_end(answer.read_end.get(), 65536));
  waitpid(pid, nullptr, 0);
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

std::vector<int> allowed_cpu_ids() {
  std::array<cpu_set_t, most_cpus / CPU_SETSIZE> mask{};
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "sched_getaffinity");
  }
  std::vector<int> ids;
  for (int id = 0; id < most_cpus; ++id) {
    if (CPU_ISSET(id % CPU_SETSIZE, &mask[id / CPU_SETSIZE])) ids.push_back(id);
  }
  return ids;
}

std::vector<job::Cpu> allowed_cpus() {
  std::vector<job::Cpu> cpus;
  std::ranges::transform(allowed_cpu_ids(), std::back_inserter(cpus), describe_cpu);
  return cpus;
}

// NVIDIA's, else AMD's, in the order in which a worker will number them.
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

// A container sees all of the host's PCI devices, but can open only its own. None is opened here, since that claims it.
bool is_usable_through_vfio(const fs::path& device) {
  std::error_code ignored;
  const fs::path group = "/dev/vfio" / fs::read_symlink(device / "iommu_group", ignored).filename();
  return fs::is_character_file(group, ignored) && access(group.c_str(), R_OK | W_OK) == 0;
}

job::Tpus visible_tpus(const cli::Environment& environment) {
  job::Tpus tpus;
  if (access("/dev/vfio", F_OK) != 0) return tpus;
  for (const fs::path& device : entries("/sys/bus/pci/devices", "")) {
    if (cli::trimmed(process::peek_file(device / "vendor")) != job::tpu_pci_vendor) continue;
    const std::string id = process::peek_file(device / "device");
    const auto model = std::ranges::find(job::tpu_models, cli::trimmed(id), &job::TpuModel::pci_id);
    if (model == job::tpu_models.end() || !is_usable_through_vfio(device)) continue;
    tpus.model = &*model;
    tpus.devices.push_back(std::to_string(tpus.devices.size()));
  }
  if (const auto mask = cli::variable_setting(environment, job::tpu_variables::visible_devices)) {
    const std::size_t present = tpus.devices.size();
    tpus.devices = cli::split(mask->value, ',');
    tpus.devices.resize(std::min(present, tpus.devices.size()));
  }
  return tpus;
}

cli::Environment read_environment() {
  cli::Environment environment;
  for (char** entry = environ; *entry; ++entry) {
    const std::string_view text = *entry;
    if (const auto equals = text.find('='); equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

std::string read_hostname() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  return gethostname(name.data(), name.size() - 1) == 0 && name[0] != '\0' ? name.data() : "localhost";
}

// As the user's shell names it, since a symbolic link may have different targets on different hosts.
std::string working_folder(const cli::Environment& environment) {
  std::error_code ignored;
  const auto named = cli::variable_setting(environment, "PWD");
  if (named && named->value.starts_with('/') && fs::equivalent(named->value, ".", ignored)) return named->value;
  return fs::current_path(ignored);
}

job::FileFacts inspect(const std::string& path) {
  using Kind = job::FileFacts::Kind;
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  if (S_ISDIR(status.st_mode)) return {Kind::folder};
  // Reading a pipe would take the start of the script out of it.
  return {Kind::file, access(path.c_str(), X_OK) == 0, S_ISREG(status.st_mode) ? process::peek_file(path, 1024) : ""};
}

std::string output_of(const std::vector<std::string>& words) try {
  constexpr std::size_t limit = std::size_t{64} << 20;
  const process::Descriptor nothing = process::open_null();
  process::Pipe output = process::open_pipe();
  process::Command command{.executable = words.front(),
                           .arguments = words,
                           .input = nothing.get(),
                           .output = output.write_end.get(),
                           .error = nothing.get()};
  for (char** entry = environ; *entry; ++entry) command.environment.emplace_back(*entry);
  getrlimit(RLIMIT_NOFILE, &command.open_files);
  const pid_t pid = process::spawn(command);
  output.write_end = {};
  std::string text = process::read_to_end(output.read_end.get(), limit);
  output.read_end = {};
  waitpid(pid, nullptr, 0);
  return text;
} catch (const std::system_error&) {
  return "";
}

}  // namespace

std::string random_digits(std::size_t bytes) { return boost::algorithm::hex_lower(net::random_bytes(bytes)); }

job::Machine this_machine() {
  const cli::Environment environment = read_environment();
  std::error_code ignored;
  return {.environment = environment,
          .hostname = read_hostname(),
          .folder = working_folder(environment),
          .launcher = fs::read_symlink("/proc/self/exe", ignored),
          .fresh_id = to_string(boost::uuids::random_generator()()),
          .fresh_secret = random_digits(32),
          .lineage = idist::slurm::read_lineage(cli::variables_of(environment)),
          .cpu_count = static_cast<int>(allowed_cpu_ids().size()),
          .inspect = inspect,
          .read = process::read_file,
          .output_of = output_of,
          .imports = process::imported_names,
          .has_interface = [](const std::string& name) { return if_nametoindex(name.c_str()) != 0; },
          .has_address = [](const std::string& address) { return net::interface_of(address).has_value(); },
          .cpus = allowed_cpus,
          .gpus = visible_gpus,
          .xpus = visible_xpus,
          .tpus = visible_tpus};
}

}  // namespace idistrun::machine
