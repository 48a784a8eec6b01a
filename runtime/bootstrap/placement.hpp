// What a launcher's variables say of this process's place in the job, and of where its ranks meet. No effects.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/base/slurm.hpp"

namespace idist::detail {

// Looks up a variable. An empty one counts as not set.
using Variables = slurm::Variables;
std::optional<std::string> environment_variable(const char* name);

enum class LauncherKind { None, Torch, Horovod, OpenMpi, Pmi, Slurm };

struct Placement {
  LauncherKind launcher = LauncherKind::None;
  // False if neither a launcher nor the caller gave a rank.
  bool is_stated = false;
  int rank = 0;
  int size = 1;
  std::optional<int> local_rank;
  std::optional<int> local_size;
  std::optional<int> node_rank;
  std::optional<int> node_count;
  std::optional<slurm::Step> step;  // if srun started the ranks itself

  bool is_one_node() const { return size == 1 || local_size == size; }
};

// `rank` and `size` replace the launcher's. Throws Error, naming the variable, if the set is incomplete or absurd.
Placement read_placement(const Variables& variables, std::optional<int> rank, std::optional<int> size);

struct Layout {
  int local_rank = 0;
  int local_size = 1;
  int node_rank = 0;
  int node_count = 1;
};

// What the launcher left unsaid follows from `hosts`, the host name of each rank.
Layout layout_of(const Placement& placement, const std::vector<std::string>& hosts);

struct Endpoint {
  std::string host;
  int port = 0;

  std::string text() const;
};

// Takes HOST:PORT or [V6]:PORT.
std::optional<Endpoint> parse_endpoint(const std::string& text);

namespace via {
struct Alone {};
struct AtAddress {
  Endpoint endpoint;
  bool launcher_serves;
};
struct InFile {
  std::string path;
};
// Rank 0 serves on a free port, and tells the others through whatever their launcher offers.
struct AsAnnounced {};
}  // namespace via
using BootstrapMethod = std::variant<via::Alone, via::AtAddress, via::InFile, via::AsAnnounced>;

// Nothing for env://. Throws Error if it is malformed.
std::optional<BootstrapMethod> parse_init_method(const std::string& init_method);
BootstrapMethod choose_bootstrap_method(const std::string& init_method, const Placement& placement,
                                        const Variables& variables);

}  // namespace idist::detail
