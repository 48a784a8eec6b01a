#include "runtime/bootstrap/placement.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <idist/error.hpp>
#include <map>

#include "runtime/base/slurm_lineage.hpp"
#include "runtime/base/variables.hpp"

namespace idist::detail {
namespace {

constexpr int max_port = 65535;
constexpr int max_ranks = 1 << 20;

struct Names {
  LauncherKind launcher;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size = nullptr;
  const char* node_rank = nullptr;
  const char* node_count = nullptr;
};

// Innermost first: a launcher's workers inherit the variables of whatever started the launcher.
constexpr std::array<Names, 5> launchers = {{
    {LauncherKind::Torch, variables::rank, variables::world_size, variables::local_rank, variables::local_world_size,
     variables::node_rank, variables::node_count},
    {LauncherKind::Horovod, "HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE"},
    {LauncherKind::OpenMpi, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {LauncherKind::Pmi, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {LauncherKind::Slurm, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"},
}};

std::optional<int> parse_int(std::string_view text, int low, int high) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < low || value > high) return std::nullopt;
  return value;
}

int checked(const char* name, const std::string& text, int low, int high) {
  if (const auto value = parse_int(text, low, high)) return *value;
  throw Error(std::string(name) + " is '" + text + "', but must be a whole number from " + std::to_string(low) +
              " to " + std::to_string(high));
}

std::optional<int> read_int(const Variables& variables, const char* name, int low, int high) {
  const auto text = name ? variables(name) : std::nullopt;
  return text ? std::optional(checked(name, *text, low, high)) : std::nullopt;
}

bool is_task(const Variables& variables) { return slurm::is_task(variables, slurm::read_lineage(variables)); }

// srun's PMI names its step, as in 4711.0, and its variables are passed on like the step's own.
bool is_pmi_inherited(const Variables& variables) {
  const std::string named = variables("PMI_JOBID").value_or("");
  if (named.find('.') == std::string::npos || !variables("SLURM_STEP_ID") || variables("MPI_LOCALNRANKS")) return false;
  const std::string step = variables("SLURM_JOB_ID").value_or("") + "." + slurm::step_id(variables);
  return (named != step && !variables("SLURM_HET_SIZE")) || !is_task(variables);
}

// The first of a launcher's variables that is set, or null.
const char* evidence_of(const Names& names, const Variables& variables) {
  // A batch script has SLURM_PROCID without being a task of a step, and may have all the variables of another job's.
  if (names.launcher == LauncherKind::Slurm) return variables(names.size) && is_task(variables) ? names.size : nullptr;
  if (names.launcher == LauncherKind::Pmi && is_pmi_inherited(variables)) return nullptr;
  for (const char* name : {names.rank, names.size, names.local_rank}) {
    if (variables(name)) return name;
  }
  return nullptr;
}

// srun may also serve PMI, and a step may also carry the daemons of an mpiexec.
void adopt_step(const Variables& variables, Placement& placement) try {
  auto step = slurm::read_step(variables, slurm::read_lineage(variables));
  if (!step || step->task_count != placement.size || step->task != placement.rank || variables("MPI_LOCALNRANKS"))
    return;
  if (step->hosts.size() == 1) placement.local_size = placement.size;
  if (!placement.local_rank) placement.local_rank = read_int(variables, "SLURM_LOCALID", 0, placement.size - 1);
  placement.step = std::move(step);
} catch (const std::invalid_argument& error) {
  throw Error(error.what());
}

Placement place(const Names& names, const Variables& variables, std::optional<int> rank, std::optional<int> size) {
  const auto require = [&](const char* name) {
    if (auto text = variables(name)) return *text;
    const char* evidence = evidence_of(names, variables);
    throw Error(evidence ? std::string(evidence) + " is set but " + name + " is not; set both, or neither to run alone"
                         : std::string("rank and world_size go together; give both, or set ") + name);
  };
  const std::string size_text = size ? std::to_string(*size) : require(names.size);
  const std::string rank_text = rank ? std::to_string(*rank) : require(names.rank);

  Placement placement{.is_stated = true};
  placement.size = checked(size ? "world_size" : names.size, size_text, 1, max_ranks);
  placement.rank = checked(rank ? "rank" : names.rank, rank_text, 0, placement.size - 1);
  // The launcher's layout does not describe a job that the caller has numbered differently.
  if (variables(names.rank).value_or(rank_text) != rank_text) return placement;
  if (variables(names.size).value_or(size_text) != size_text) return placement;

  if (evidence_of(names, variables)) placement.launcher = names.launcher;
  placement.local_size = read_int(variables, names.local_size, 1, placement.size);
  placement.local_rank = read_int(variables, names.local_rank, 0, placement.local_size.value_or(max_ranks) - 1);
  placement.node_count = read_int(variables, names.node_count, 1, placement.size);
  placement.node_rank = read_int(variables, names.node_rank, 0, placement.node_count.value_or(placement.size) - 1);
  if (names.launcher == LauncherKind::Slurm || names.launcher == LauncherKind::Pmi) adopt_step(variables, placement);
  return placement;
}

}  // namespace

std::optional<std::string> environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value && *value ? std::optional<std::string>(value) : std::nullopt;
}

Placement read_placement(const Variables& variables, std::optional<int> rank, std::optional<int> size) {
  for (const Names& names : launchers) {
    if (evidence_of(names, variables)) return place(names, variables, rank, size);
  }
  return rank || size ? place(launchers.front(), variables, rank, size) : Placement{};
}

Layout layout_of(const Placement& placement, const std::vector<std::string>& hosts) {
  const std::string& own = hosts.at(placement.rank);
  std::map<std::string_view, int> node_of;
  for (const std::string& host : hosts) node_of.emplace(host, static_cast<int>(node_of.size()));
  const auto own_among = [&](int ranks) {
    return static_cast<int>(std::count(hosts.begin(), hosts.begin() + ranks, own));
  };
  return {.local_rank = placement.local_rank.value_or(own_among(placement.rank)),
          .local_size = placement.local_size.value_or(own_among(placement.size)),
          .node_rank = placement.node_rank.value_or(node_of.at(own)),
          .node_count = placement.node_count.value_or(static_cast<int>(node_of.size()))};
}

std::string Endpoint::text() const {
  return (host.find(':') == std::string::npos ? host : "[" + host + "]") + ":" + std::to_string(port);
}

std::optional<Endpoint> parse_endpoint(const std::string& text) {
  const std::size_t colon = text.rfind(':');
  if (colon == std::string::npos) return std::nullopt;
  std::string host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find_first_of(":[]/") != std::string::npos) {
    return std::nullopt;
  }
  const auto port = parse_int(std::string_view(text).substr(colon + 1), 1, max_port);
  if (host.empty() || !port) return std::nullopt;
  return Endpoint{host, *port};
}

std::optional<BootstrapMethod> parse_init_method(const std::string& init_method) {
  constexpr std::string_view tcp = "tcp://";
  constexpr std::string_view file = "file://";
  if (init_method == "env://") return std::nullopt;
  if (init_method.find('?') != std::string::npos) {
    throw Error("init_method '" + init_method + "' has a query; give rank and world_size as options instead");
  }
  if (init_method.starts_with(file) && init_method.size() > file.size()) {
    return via::InFile{init_method.substr(file.size())};
  }
  if (init_method.starts_with(tcp)) {
    if (const auto endpoint = parse_endpoint(init_method.substr(tcp.size()))) return via::AtAddress{*endpoint, false};
  }
  throw Error("init_method is '" + init_method + "', but must be env://, tcp://HOST:PORT or file://PATH");
}

BootstrapMethod choose_bootstrap_method(const std::string& init_method, const Placement& placement,
                                        const Variables& variables) {
  auto method = parse_init_method(init_method);
  if (method && !placement.is_stated) {
    throw Error(init_method + " does not say which rank this is; give rank and world_size, or set RANK and WORLD_SIZE");
  }
  if (placement.size == 1) return via::Alone{};

  const auto host = variables(variables::master_addr);
  const auto port = variables(variables::master_port);
  if (!method) {
    const bool can_announce = placement.launcher == LauncherKind::Horovod ||
                              placement.launcher == LauncherKind::OpenMpi || placement.launcher == LauncherKind::Pmi ||
                              placement.step;
    if (!host && !port && can_announce) return via::AsAnnounced{};
    if (!host || !port) {
      const std::string missing = host ? "MASTER_PORT is" : port ? "MASTER_ADDR is" : "MASTER_ADDR and MASTER_PORT are";
      throw Error("this is rank " + std::to_string(placement.rank) + " of " + std::to_string(placement.size) + " but " +
                  missing + " not set; say where the ranks meet, or start the job with idistrun");
    }
    const bool has_brackets = host->starts_with('[') && host->ends_with(']');
    method = via::AtAddress{
        {has_brackets ? host->substr(1, host->size() - 2) : *host, checked(variables::master_port, *port, 1, max_port)},
        false};
  }
  if (auto* address = std::get_if<via::AtAddress>(&*method)) {
    // The launcher holds that port under every name of its host.
    address->launcher_serves =
        variables(variables::use_agent_store) == "True" && port == std::to_string(address->endpoint.port);
  }
  return *method;
}

}  // namespace idist::detail
