#include "launcher/cli/options.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string.hpp>
#include <numeric>

namespace idistrun::cli {
namespace {

constexpr unsigned pet = Option::from_torchrun | Option::from_variable;
constexpr unsigned hvd = Option::from_horovodrun;
constexpr unsigned on_off = Option::negatable;
constexpr unsigned typed = Option::command_line_only;

constexpr std::string_view workers = "Start workers";
constexpr std::string_view nodes = "Span several nodes";
constexpr std::string_view hosts = "Start on other hosts through ssh";
constexpr std::string_view failures = "Stop and restart";
constexpr std::string_view hangs = "Look into a running job";
constexpr std::string_view output = "Direct input and output";
constexpr std::string_view placement = "Place workers on CPUs and GPUs";
constexpr std::string_view general = "Look before you launch";
constexpr std::string_view tuning = "From horovodrun, each to set one of Horovod's variables";
constexpr std::string_view horovodrun = "Also from horovodrun";
constexpr std::string_view legacy = "Accepted from torchrun, with no effect";

constexpr auto table = std::to_array<Option>({
    {workers, "nproc-per-node", "N", "Workers on this node: a number, gpu, xpu, tpu, cpu or auto (default 1)", pet, "",
     "", "gpu xpu tpu cpu auto"},
    {workers, "num-proc", "N", "Workers in the whole job", hvd, "np"},
    {workers, "module", "", "Run PROGRAM as a Python module", pet, "m"},
    {workers, "no-python", "", "Execute PROGRAM, even if it looks like a Python script", pet},
    {workers, "run-path", "", "Run PROGRAM under Python, whatever it looks like", pet},
    {workers, "role", "NAME", "This node's role, for ROLE_* and the log prefix (default: default)", pet},
    {workers, "legacy-local-rank", "", "Pass --local-rank=N as torch.distributed.launch does"},
    {workers, "use-env", "", "Do not pass --local-rank=N"},
    {workers, "env", "NAME[=VALUE]", "Give the workers a variable; may be repeated", Option::repeatable, "x"},
    {workers, "env-file", "FILE", "The same from lines of NAME=VALUE; may be repeated", Option::repeatable},
    {workers, "preload", "MODULES",
     "Import these Python modules (auto: the script's) once per node, and fork the workers", Option::repeatable},
    {workers, "pmi", "", "Set all of mpiexec's PMI variables; with no-, let each worker be an MPI job of its own",
     on_off},
    {workers, "horovod", "", "Serve Horovod's Gloo rendezvous, for hvd.init()"},

    {nodes, "nnodes", "N", "Nodes in the job, or MIN:MAX to start with as many as come (default 1, or srun's)", pet},
    {nodes, "master-addr", "HOST", "Where the nodes meet (default MASTER_ADDR, else 127.0.0.1)", pet},
    {nodes, "master-port", "PORT", "The job's port (default MASTER_PORT, else 29500; a free one for one node)", pet},
    {nodes, "rdzv-endpoint", "HOST:PORT", "The same two in one, or a list of such; or etcd's, or file://PATH", pet},
    {nodes, "node-rank", "N", "This node's rank (default: by scheduler order, else by host name)", pet},
    {nodes, "rdzv-id", "ID", "The job's name; a node with another is refused", pet},
    {nodes, "rdzv-backend", "NAME", "static or c10d, for torchrun's defaults; etcd, etcd-v2 or file, to meet there",
     pet, "", "", "static c10d etcd etcd-v2 file"},
    {nodes, "rdzv-conf", "K=V,...", "join_timeout, last_call_timeout, is_host, store_type, and etcd's keys", pet},
    {nodes, "standalone", "", "One node, on a free port", pet},
    {nodes, "network-interface", "NAME", "The interface for Gloo and NCCL; may be repeated", hvd | Option::repeatable,
     "", "network-interfaces"},
    {nodes, "local-addr", "HOST", "The address by which other nodes reach this node's workers", pet},
    {nodes, "secret-file", "FILE", "The secret that nodes must know (default IDIST_SECRET, else ~/.idistrun/key)"},
    {nodes, "trust-network", "", "Let any host and user join the job and use its store, as torchrun does"},
    {nodes, "store", "WHO", "Who serves the workers' store: launcher or rank0 (default launcher)", 0, "", "",
     "launcher rank0"},
    {nodes, "store-allow", "CIDR", "Let every user of machines outside the job reach the store; may be repeated",
     Option::repeatable},

    {hosts, "hosts", "LIST", "Hosts and their slots, as in n1:4,n2:4", hvd | Option::repeatable, "H", "host"},
    {hosts, "hostfile", "FILE", "The same from lines such as: n1 slots=4", hvd, "hostfile"},
    {hosts, "slots-per-host", "N", "Slots of a host that states none (default 1, or -np spread evenly)", hvd},
    {hosts, "ssh-port", "PORT", "ssh's -p", hvd, "p"},
    {hosts, "ssh-identity-file", "FILE", "ssh's -i", hvd, "i"},
    {hosts, "start-timeout", "TIME", "How long the nodes get to start and meet, with or without ssh", hvd},

    {failures, "max-restarts", "N", "Restart the whole job up to N times after a worker fails (default 0)", pet},
    {failures, "restart-backoff", "TIME", "The longest pause between restarts that follow each other (default 10s)"},
    {failures, "same-failure-limit", "N", "End the job after N like failures at one step (default 3; 0 for never)"},
    {failures, "fatal-exit-codes", "LIST", "Never restart after these exit codes, as in 2,64-78"},
    {failures, "health-check", "COMMAND", "A shell command that a node must pass before each start of its workers"},
    {failures, "health-check-timeout", "TIME", "How long that may take (default 5m)"},
    {failures, "on-failure", "COMMAND", "A shell command to run after each failure, with the report on its stdin"},
    {failures, "on-failure-timeout", "TIME", "How long that may take (default 30s)"},
    {failures, "state-dir", "DIR", "When the job ends, write its last commit there; the next run goes on from that"},
    {failures, "shutdown-timeout", "TIME", "How long workers get to exit before they are killed (default 30s)", pet},
    {failures, "time-limit", "TIME", "End the job this long after the launcher starts, with code 124"},
    {failures, "node-timeout", "TIME", "Give up a node after this much silence (default 60s)"},
    {failures, "signals-to-handle", "LIST", "Signals that end the job, besides INT, TERM, HUP and QUIT", pet},
    {failures, "keep-descendants", "", "After a success, spare the processes that workers left running (the default)",
     on_off},

    {hangs, "hang-warn", "TIME", "Report a rank that others have waited for this long (default 120s; 0 for never)"},
    {hangs, "hang-timeout", "TIME", "Treat a hang of this length as that rank's failure, with code 124"},
    {hangs, "straggler-warn", "TIME", "Report a rank that slows the others down this long (default 60s; 0 for never)"},
    {hangs, "swap-stragglers", "", "In an elastic job, give the place of such a rank's node to a spare"},
    {hangs, "health-port", "PORT", "Serve probes and /metrics over HTTP (default TORCHELASTIC_HEALTH_CHECK_PORT)"},
    {hangs, "no-inspect", "", "Put no hook into Python workers, which then get no hang reports"},
    {hangs, "post-mortem", "", "Open pdb on the rank whose exception is the root cause, and hold the others"},
    {hangs, "status", "", "Show the ranks of your running job; if there are several, add its pid or id", typed},
    {hangs, "stacks", "", "The same for their stacks, grouped by likeness", typed},
    {hangs, "watch", "", "Repeat --status until the job ends", typed},
    {hangs, "json", "", "Print --status or --stacks as JSON", typed},

    {output, "tag-output", "", "Put [RANK] before each line"},
    {output, "local-ranks-filter", "LIST", "Show the output of these local ranks only", pet},
    {output, "log-dir", "DIR", "Where logs and error files go (default: a temporary folder)", pet},
    {output, "redirects", "STREAMS", "Send to files: 1 stdout, 2 stderr, 3 both, or by local rank as in 0:1,1:3", pet,
     "r"},
    {output, "tee", "STREAMS", "The same, and show them too, prefixed", pet, "t"},
    {output, "log-line-prefix-template", "TEXT", "That prefix, from ${role_name} ${local_rank} ${rank} ${hostname}",
     pet},
    {output, "duplicate-stdout-filters", "LIST", "Collect tee'd lines that hold any of these in filtered_stdout.log",
     pet},
    {output, "duplicate-stderr-filters", "LIST", "The same for filtered_stderr.log", pet},
    {output, "stdin", "WHO", "Who reads stdin: a rank, all or none (default 0)", 0, "", "", "all none"},
    {output, "events", "FILE", "Append what happens to FILE, as JSON Lines"},
    {output, "report", "FILE", "Print an HTML page about the job in one or more such files, and start nothing",
     typed | Option::repeatable},
    {output, "verbose", "", "Say what the launcher does", hvd},
    {output, "quiet", "", "Say nothing but why the job failed"},

    {placement, "bind", "HOW", "Give each worker its own share of the CPUs: none, core or numa (default none)", 0, "",
     "", "none core numa"},
    {placement, "numa-binding", "HOW", "Bind each worker near its GPU: node, socket, exclusive or core-complex",
     Option::from_torchrun, "", "", "node socket exclusive core-complex"},
    {placement, "virtual-local-rank", "", "Show each worker only its own GPU, with LOCAL_RANK=0", pet},

    {general, "dry-run", "", "Print the nodes, ranks, commands and variables, and start nothing"},
    {general, "check", "", "Before the job, test each node's program, GPUs, shared memory and network"},
    {general, "config", "FILE", "Read options from a TOML file; the command line and PET_* win", typed},
    {general, "print-completion", "SHELL", "Print a completion script for bash, zsh, fish or tcsh",
     typed | Option::from_torchrun, "", "", "bash zsh fish tcsh"},
    {general, "print-manual", "", "Print the man page; read it with man -l -", typed},
    {general, "version", "", "Print the version", typed | hvd, "v"},
    {general, "help", "", "Print this text", typed | Option::from_torchrun, "h"},

    {horovodrun, "gloo", "", "The same as --horovod"},
    {horovodrun, "mpi", "", "The same as --pmi"},
    {horovodrun, "config-file", "FILE", "Read the next group of options from horovodrun's YAML file"},
    {horovodrun, "output-filename", "DIR", "Also write output to DIR/rank.N/stdout and stderr"},
    {horovodrun, "prefix-output-with-timestamp", "", "Put the time before each line", 0, "prefix-timestamp"},
    {horovodrun, "check-build", "", "Print which of Horovod's controllers are served", typed, "cb"},
    {horovodrun, "disable-cache", "", "No effect"},
    {horovodrun, "mpi-args", "TEXT", "No effect"},
    {horovodrun, "binding-args", "TEXT", "No effect; use --bind"},
    {horovodrun, "min-np", "N", "Make the job elastic, with at least N workers (default -np)", 0, "", "min-num-proc"},
    {horovodrun, "max-np", "N", "The same, with at most N", 0, "", "max-num-proc"},
    {horovodrun, "host-discovery-script", "FILE", "The same, on the hosts that FILE prints; it is run every second"},
    {horovodrun, "elastic-timeout", "TIME", "How long an elastic job waits for enough workers (default 600s)"},
    {horovodrun, "reset-limit", "N", "How often an elastic job may regroup (default: no limit)"},
    {horovodrun, "blacklist-cooldown-range", "MIN MAX",
     "The pause before a lost host is called again (default 10 300)"},
    {horovodrun, "jsrun", "", "Refused: LSF is not supported"},

    {tuning, "fusion-threshold-mb", "N"},
    {tuning, "cycle-time-ms", "N"},
    {tuning, "cache-capacity", "N"},
    {tuning, "hierarchical-allreduce", "", "", on_off},
    {tuning, "hierarchical-allgather", "", "", on_off},
    {tuning, "torus-allreduce", "", "", on_off},
    {tuning, "autotune", "", "", on_off},
    {tuning, "autotune-log-file", "FILE"},
    {tuning, "autotune-warmup-samples", "N"},
    {tuning, "autotune-steps-per-sample", "N"},
    {tuning, "autotune-bayes-opt-max-samples", "N"},
    {tuning, "autotune-gaussian-process-noise", "N"},
    {tuning, "timeline-filename", "FILE"},
    {tuning, "timeline-mark-cycles", "", "", on_off},
    {tuning, "stall-check", "", "", on_off},
    {tuning, "stall-check-warning-time-seconds", "N"},
    {tuning, "stall-check-shutdown-time-seconds", "N"},
    {tuning, "mpi-threads-disable", "", "", on_off},
    {tuning, "num-nccl-streams", "N"},
    {tuning, "thread-affinity", "CPUS"},
    {tuning, "gloo-timeout-seconds", "N"},
    {tuning, "tcp"},
    {tuning, "log-level", "LEVEL", "", 0, "", "", "TRACE DEBUG INFO WARNING ERROR FATAL"},
    {tuning, "log-hide-timestamp", "", "", on_off},
    {tuning, "log-with-timestamp"},
    {tuning, "log-without-timestamp"},

    {legacy, "monitor-interval", "TIME", "Exits are noticed at once", pet},
    // Most releases of torchrun lack this one, and read --e as --event-log-handler.
    {legacy, "exit-barrier-timeout", "TIME", "A node that has finished waits for the job's verdict",
     Option::from_variable},
    {legacy, "start-method", "NAME", "Use --preload to fork workers", pet, "", "", "spawn fork forkserver"},
    {legacy, "logs-specs", "NAME", "Python plugins cannot be loaded", Option::from_torchrun},
    {legacy, "event-log-handler", "NAME", "Use --events", pet},
});

int precedence(const Option& option) {
  if (option.has(Option::from_torchrun)) return 0;
  return option.has(Option::from_horovodrun) || option.group == horovodrun || option.group == tuning ? 1 : 2;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t best = std::min({row[i] + 1, row[i - 1] + 1, diagonal + (letter == to[i - 1] ? 0 : 1)});
      diagonal = row[i];
      row[i] = best;
    }
  }
  return row.back();
}

}  // namespace

std::string Option::variable() const { return "PET_" + boost::to_upper_copy(with_underscores(name)); }

std::string Option::flags(std::string_view separator) const {
  return fmt::format("{}--{}{}", alias.empty() ? "" : fmt::format("-{}{}", alias, separator),
                     has(negatable) ? "[no-]" : "", name);
}

std::span<const Option> all_options() { return table; }

const Option* find_option(std::string_view name) {
  const std::string dashed = with_dashes(name);
  const auto found = std::ranges::find_if(table, [&](const Option& option) {
    return option.name == dashed || (!name.empty() && option.long_alias == dashed);
  });
  return found == table.end() ? nullptr : &*found;
}

std::vector<std::string_view> expand_abbreviation(std::string_view prefix) {
  std::vector<std::string_view> names;
  for (int level = 0; level < 3 && names.empty() && !prefix.empty(); ++level) {
    for (const Option& option : table) {
      if (precedence(option) == level && option.name.starts_with(prefix)) names.push_back(option.name);
    }
  }
  return names;
}

std::string_view nearest_option(std::string_view name) {
  const std::string typo = with_dashes(name.substr(0, 64));
  std::string_view nearest;
  std::size_t least = typo.size() / 3 + 2;
  for (const Option& option : table) {
    const bool part = typo.size() > 3 &&
                      (option.name.find(typo) != std::string_view::npos || option.name.starts_with(typo.substr(0, 5)));
    if (const std::size_t distance = std::min(edit_distance(typo, option.name), part ? 3 : least); distance < least) {
      least = distance;
      nearest = option.name;
    }
  }
  return nearest;
}

std::string with_dashes(std::string_view name) { return boost::replace_all_copy(std::string(name), "_", "-"); }
std::string with_underscores(std::string_view name) { return boost::replace_all_copy(std::string(name), "-", "_"); }

}  // namespace idistrun::cli
