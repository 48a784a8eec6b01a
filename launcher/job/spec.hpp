// What this node is to do, with every default filled in and every value checked.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "launcher/cli/settings.hpp"
#include "launcher/job/binding.hpp"
#include "launcher/job/policy_spec.hpp"
#include "launcher/job/tpu.hpp"

namespace idistrun::job {

inline constexpr std::size_t name_limit = 200;  // of a run id or a role; the id also names a folder

// Where the nodes elect their coordinator: in a shared file if `path` is set, else in etcd.
struct RegistrySpec {
  std::string path;
  std::vector<std::pair<std::string, int>> endpoints;
  std::string prefix;
  bool uses_tls = false;
  std::string authority_file;
  std::string certificate_file;
  std::string key_file;
};

struct RendezvousSpec {
  enum class Backend { fixed, c10d };  // torchrun's "static" and "c10d", which differ here only in defaults

  int min_nodes = 1;
  int max_nodes = 1;
  bool is_elastic = false;  // it regroups as nodes come and go
  // Further bounds on an elastic job, which horovodrun states in workers. A node takes part whole or not at all.
  int min_workers = 1;
  int first_workers = 1;  // that the first generation needs
  std::optional<int> max_workers;
  std::optional<int> max_regroupings;

  Backend backend = Backend::fixed;
  std::optional<RegistrySpec> registry;  // if set, `host` is loopback and `port` is only this node's own
  std::string host;
  std::string stated_host;           // by the user, whose scripts may have it in a URL of their own
  bool expects_node_0_here = false;  // the address is loopback, and this node cannot be node 0
  int port = 0;                      // 0 for any free one
  std::vector<std::pair<std::string, int>> more_endpoints;  // the rest of --rdzv-endpoint's list
  // Where SLURM or a remote launcher has laid out the job: more names of the listening node, and ports in case one is
  // taken.
  std::vector<std::string> more_hosts;
  std::vector<int> more_ports;
  std::string preset_job;  // PresetRank::job, if SLURM or a remote launcher has laid out the job
  bool is_closed = false;  // to nodes that lack the same preset_job
  std::optional<bool> is_host;
  std::optional<int> node_rank;
  std::optional<int> scheduler_order;
  std::string stated_run_id;
  std::string run_id;  // for the workers
  std::string secret;  // if empty, the user's key file
  bool trusts_network = false;
  std::string local_address;
  std::string interfaces;  // a comma list
  bool launcher_serves_store = true;
  std::vector<std::string> store_networks;
  cli::Duration join_timeout{};
  cli::Duration last_call{};
  cli::Duration node_timeout{};
};

// Why the program cannot start.
struct StartError {
  int exit_code = 0;
  std::string text;
};

struct ProgramSpec {
  std::string name;  // what nodes compare
  std::string executable;
  std::vector<std::string> command;  // the words before the user's arguments
  std::vector<std::string> arguments;
  bool pass_local_rank = false;
  std::optional<StartError> start_error;
};

// A Python that imports modules, and from which the workers are forked.
struct PreloadSpec {
  std::vector<std::string> modules;
  std::string interpreter;
  std::vector<std::string> words;  // its options, and then the script, module or code that it runs
  std::size_t first_argument = 0;  // where the script's own arguments begin in a worker's command
};

enum class Stream { out = 1, err = 2 };

struct Redirection {
  bool to_file = false;
  bool to_console = true;
  bool teed = false;
};

struct OutputSpec {
  enum class Verbosity { quiet, normal, verbose };
  static constexpr int all_ranks = -1;

  std::string log_dir;  // empty for a temporary one
  bool keeps_files = true;
  std::vector<Redirection> out_routes;  // by local rank
  std::vector<Redirection> err_routes;
  std::string prefix_template;  // for tee'd streams
  std::string plain_out_template;
  std::string plain_err_template;
  std::vector<std::string> out_filters;
  std::vector<std::string> err_filters;
  bool stamps_time = false;
  std::string rank_folder;  // horovodrun's --output-filename
  std::optional<int> stdin_rank = 0;
  bool may_prompt = true;
  std::optional<cli::Setting> events_file;
  Verbosity verbosity = Verbosity::normal;

  const Redirection& route(int local_rank, Stream stream) const {
    return (stream == Stream::out ? out_routes : err_routes).at(local_rank);
  }
};

struct CheckSpec {
  int gpus = 0;
  std::string program;  // the file that planning looked for
};

struct HangSpec {
  std::optional<cli::Duration> warn;
  std::optional<cli::Duration> timeout;
  bool hooks_python = true;
  bool post_mortem = false;
  cli::Duration straggler_warn{};  // 0 for never
  bool swaps_stragglers = false;
};

struct WatchdogSpec {
  std::optional<cli::Setting> timer_file;
  std::optional<cli::Duration> kernel_wait_limit;
};

// How a launcher that a remote launcher has started marks its reports.
struct ControlAddress {
  std::string mark;
  int node = 0;
  bool is_under_srun = false;
  std::string window;  // as in the LaunchRequest
};

struct OpenMpiSpec {
  std::string folder;      // for its files, and made only once a worker uses it
  bool is_linked = false;  // by the program itself
  bool is_oversubscribed = false;
};

struct JobSpec {
  std::string hostname;
  std::string role;
  int workers = 1;
  cli::Environment environment;  // what workers inherit
  RendezvousSpec rendezvous;
  ProgramSpec program;
  std::optional<PreloadSpec> preload;
  OutputSpec output;

  bool serves_horovod = false;
  bool serves_pmi = false;
  // For workers that may turn out to need them, in a form that changes nothing for those that do not.
  bool offers_horovod = false;
  bool offers_pmi = false;
  OpenMpiSpec open_mpi;
  std::optional<CheckSpec> check;

  int max_restarts = 0;
  PolicySpec policy;
  std::optional<HealthPortSpec> health_port;
  cli::Duration grace{};
  std::optional<cli::Duration> time_limit;
  std::set<int> stop_signals;
  std::string stop_signals_text;
  std::string state_folder;
  bool keep_descendants = true;
  HangSpec hangs;
  WatchdogSpec watchdog;

  std::vector<CpuSet> cpu_sets;              // by local rank; empty if workers are not bound
  std::vector<std::string> visible_devices;  // by local rank, for --virtual-local-rank
  bool masks_hip = false;                    // HIP_VISIBLE_DEVICES then names the device too
  std::optional<TpuSpec> tpu;

  std::optional<ControlAddress> control;
  std::optional<int> caller;  // a socket to idistrun.launch()
  bool dry_run = false;
  std::string line_for_other_nodes;
  std::vector<std::string> notices;
};

}  // namespace idistrun::job
