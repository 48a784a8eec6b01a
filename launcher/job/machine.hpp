// All that planning may know of the machine. The costly parts are functions, asked only when an option needs them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/cli/settings.hpp"
#include "launcher/job/tpu_models.hpp"
#include "runtime/base/slurm.hpp"

namespace idistrun::job {

struct FileFacts {
  enum class Kind { missing, file, folder };

  Kind kind = Kind::missing;
  bool executable = false;
  std::string head;  // the first bytes of a regular file
};

// A CPU that this process may run on. Each other field names a group that it belongs to.
struct Cpu {
  int id = 0;
  int core = 0;
  int cache = 0;  // the last level
  int numa_node = 0;
  int socket = 0;
};

struct Device {
  std::optional<int> numa_node;
};

struct Tpus {
  const TpuModel* model = nullptr;
  std::vector<std::string> devices;  // as TPU_VISIBLE_DEVICES names them
};

struct Machine {
  cli::Environment environment;
  std::string hostname;
  std::string folder;    // the working one; empty if it has been removed
  std::string launcher;  // the real path of this program; empty if unknown
  std::string fresh_id;  // a new UUID
  std::string fresh_secret;
  idist::slurm::Lineage lineage;
  int cpu_count = 1;  // that this process may run on

  std::function<FileFacts(const std::string& path)> inspect;
  // At most `limit` bytes. Throws std::system_error.
  std::function<std::string(const std::string& path, std::size_t limit)> read;
  // What a command that only asks something prints. Empty if it cannot run.
  std::function<std::string(const std::vector<std::string>& command)> output_of;
  // The libraries and symbols that a compiled program names. None for any other file.
  std::function<std::vector<std::string>(const std::string& path)> imports;
  std::function<bool(const std::string& name)> has_interface;
  std::function<bool(const std::string& address)> has_address;
  std::function<std::vector<Cpu>()> cpus;
  std::function<std::vector<Device>(const cli::Environment& workers)> gpus;
  std::function<std::vector<Device>(const cli::Environment& workers)> xpus;
  std::function<Tpus(const cli::Environment& workers)> tpus;
};

}  // namespace idistrun::job
