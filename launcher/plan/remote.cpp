// Whether this launcher is to start the others, through ssh or srun, and on which hosts.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <climits>

#include "launcher/config/endpoints.hpp"
#include "launcher/config/text_file.hpp"
#include "launcher/plan/plan.hpp"
#include "runtime/base/loopback.hpp"

namespace idistrun::plan {
namespace {

// They describe one machine or one login, and would mislead on another.
constexpr std::array local_prefixes{"SSH_", "XDG_RUNTIME_DIR", "XDG_SESSION_", "DBUS_SESSION_"};
constexpr std::array local_names{"HOSTNAME", "HOST", "DISPLAY", "KRB5CCNAME", "TPU_WORKER_ID", "CLOUD_TPU_TASK_ID"};
constexpr std::array account_names{"HOME", "USER", "LOGNAME"};

std::optional<cli::Setting> host_option(const cli::Settings& settings) {
  const auto list = settings.find("hosts"), file = settings.find("hostfile");
  if (list && file) file->reject("this and --hosts both name the hosts; give one of them");
  const auto fixed = list ? list : file, script = settings.find("host-discovery-script");
  if (script && fixed) script->reject("this and " + fixed->origin + " both name the hosts; give one of them");
  return fixed ? fixed : script;
}

bool is_this_machine(const config::Host& host, const job::Machine& machine) {
  const std::string name = cli::lower_case(host.name), own = cli::lower_case(machine.hostname);
  return host.user.empty() &&
         (name == "localhost" || name == own || name == own.substr(0, own.find('.')) || machine.has_address(name));
}

bool is_elastic(const cli::Settings& settings) {
  return elastic_option(settings) || settings.text("nnodes").find(':') != std::string::npos;
}

std::vector<job::RemoteSpec::Node> as_nodes(const std::vector<config::Host>& hosts, const job::Machine& machine) {
  std::vector<job::RemoteSpec::Node> nodes;
  nodes.reserve(hosts.size());
  for (const config::Host& host : hosts) nodes.push_back({host, is_this_machine(host, machine)});
  return nodes;
}

job::RemoteSpec::Discovery plan_discovery(const PlanInput& input, const cli::Setting& script) {
  const job::FileFacts file = input.machine.inspect(script.value);
  const bool is_file = file.kind == job::FileFacts::Kind::file;
  if (is_file && !file.executable) script.reject("it is not executable; run chmod +x on it");
  const std::string path = script.value.find('/') == std::string::npos ? "./" + script.value : script.value;
  const auto read = [settings = input.settings, machine = input.machine](std::string_view output) {
    std::vector<config::Host> hosts = config::parse_discovered_hosts(output);
    assign_elastic_slots(settings, hosts);
    return as_nodes(hosts, machine);
  };
  return {is_file ? cli::shell_line({path}) : script.value, read};
}

// The --nnodes that the nodes get. Its maximum is at most the number of hosts, so that the job starts once all are
// there.
std::string node_count_text(const PlanInput& input, const job::RemoteSpec& spec) {
  const cli::Settings& settings = input.settings;
  if (!is_elastic(settings)) return std::to_string(spec.node_count);
  const auto stated = settings.find("nnodes");
  const auto [least, most] = stated ? node_bounds(*stated) : std::pair(1, config::node_limit);
  if (least > spec.node_count) stated->reject(fmt::format("only {} hosts are listed", spec.node_count));
  if (!elastic_option(settings) && settings.find("num-proc")) {
    settings.find("num-proc")->reject("the job's size may change; give --min-np too, or leave it out");
  }
  job::RendezvousSpec bounds;
  plan_worker_bounds(settings, bounds);
  int offered = 0;
  for (const job::RemoteSpec::Node& node : spec.nodes)
    offered += node.host.slots.value_or(config::workers_per_node_limit);
  if (!spec.nodes.empty() && offered < bounds.first_workers) {
    throw cli::UsageError(
        fmt::format("the job needs {} workers, but the hosts have only {} slots; give more, as in n1:8",
                    bounds.first_workers, offered));
  }
  if (most == 1 && spec.node_count > 1) stated->reject("a job of one node cannot be elastic; raise MAX, or give 1");
  return fmt::format("{}:{}", least, std::min(most, spec.node_count));
}

std::vector<job::RemoteSpec::Node> plan_nodes(const PlanInput& input, const cli::Setting& option) {
  const cli::Settings& settings = input.settings;
  if (input.line.program && option.value.ends_with(',') && input.line.program->find(':') != std::string::npos) {
    option.reject("the list ends here; write it with no blanks, as in n1:4,n2:4");
  }
  std::vector<config::Host> hosts =
      settings.find("hosts") ? config::parse_hosts(settings.all("hosts"))
                             : config::parse_host_file(input.read(option, config::text_file_limit), option.value);
  is_elastic(settings) ? assign_elastic_slots(settings, hosts) : assign_slots(settings, hosts);
  return as_nodes(hosts, input.machine);
}

void plan_ssh(const PlanInput& input, const cli::Setting& option, job::RemoteSpec& spec) {
  const cli::Settings& settings = input.settings;
  if (const auto rank = settings.find("node-rank")) rank->reject("the order of the hosts sets the ranks; leave it out");
  if (const auto timeout = settings.find("start-timeout")) spec.login_timeout = timeout->duration();
  plan_cooldown(settings, spec);
  if (const auto port = settings.find("ssh-port")) spec.ssh_port = std::to_string(port->integer(1, 65535));
  if (const auto identity = settings.find("ssh-identity-file")) {
    if (input.machine.inspect(identity->value).kind != job::FileFacts::Kind::file)
      identity->reject("there is no such file");
    spec.ssh_identity = identity->value;
  }
  if (spec.discovery || !std::ranges::all_of(spec.nodes, &job::RemoteSpec::Node::is_local)) {
    spec.ssh_or_srun = locate("ssh", input.machine).value_or("");
    if (spec.ssh_or_srun.empty()) option.reject("ssh is not on PATH; install OpenSSH's client");
  }

  for (const auto& [name, value] : input.machine.environment) {
    const auto starts = [&name = name](const char* prefix) { return name.starts_with(prefix); };
    const bool is_local = std::ranges::any_of(local_prefixes, starts) || std::ranges::count(local_names, name) > 0 ||
                          (input.persona == Persona::horovodrun && name.ends_with("CUDA_VISIBLE_DEVICES"));
    if (!is_local && name != "IDIST_SECRET") spec.request.environment.emplace(name, value);
  }
}

bool names_no_peer(const cli::Setting& address, const cli::Settings& settings) {
  const std::string backend = settings.text("rdzv-backend", "static");
  const bool is_registry =
      (backend != "static" && backend != "c10d") || config::parse_conf(settings).contains("store_type");
  return !is_registry && address.value.find(',') == std::string::npos &&
         idist::means_localhost(config::parse_endpoint(address, address.value).host);
}

// How many nodes srun is to start on; 0 unless this is a batch script or an allocation's shell that names no peer.
int nodes_in_allocation(const PlanInput& input) {
  const cli::Settings& settings = input.settings;
  const cli::Environment& environment = input.machine.environment;
  const auto count = settings.find("nnodes");
  if (!count || !cli::variable_setting(environment, "SLURM_JOB_ID") || is_worker(environment)) return 0;
  if (settings.find("node-rank") || settings.find("standalone")) return 0;
  const auto [least, most] = node_bounds(*count);
  // A step of one task that is told where to meet is one of several.
  const auto step = slurm_step(input.machine);
  if (most == 1 || (step && (step->task_count > 1 || cli::variable_setting(environment, "MASTER_ADDR")))) return 0;
  auto allocated = cli::variable_setting(environment, "SLURM_JOB_NUM_NODES");
  if (!allocated) return 0;
  const int have = allocated->integer(1, INT_MAX);
  // Only a loopback address names no peer. With too few nodes for that, it serves several launchers on this one.
  auto address = settings.find("rdzv-endpoint");
  if (!address) address = settings.find("master-addr");
  if (address && (step || least == 1 || have < least || !names_no_peer(*address, settings))) return 0;
  if (have < least) {
    count->reject(fmt::format("SLURM's job has only {} node{}; ask it for more, with --nodes {}", have,
                              have == 1 ? "" : "s", least));
  }
  return is_elastic(settings) ? have : most;
}

// With nothing to regroup, horovodrun's bounds only limit the slots.
void keep_to_one_node(job::RemoteSpec& spec) {
  cli::Settings& settings = spec.request.line.settings;
  if (const auto most = settings.find("max-np"); most && !spec.nodes.empty() && spec.nodes[0].host.slots) {
    spec.nodes[0].host.slots = std::min(*spec.nodes[0].host.slots, most->integer(1, INT_MAX));
  }
  if (elastic_option(settings)) settings.remove("num-proc");
  settings.remove("min-np");
  settings.remove("max-np");
}

// Options are checked here, before any node is started. What only a node can know is taken on trust.
job::JobSpec plan_first_node(const job::RemoteSpec& spec, job::Machine machine) {
  job::LaunchRequest request = spec.request;
  request.preset = job::PresetRank{"slurm", 0, {machine.hostname}, true};
  if (!spec.uses_srun()) {
    const config::Host first = (spec.discovery ? spec.discovery->read("host").at(0) : spec.nodes[0]).host;
    request = request_for(spec, first, {spec.id, 0, {first.name}, true});
  }
  machine.has_interface = [](const std::string& /*name*/) { return true; };
  machine.gpus = machine.xpus = [](const cli::Environment& /*workers*/) { return std::vector<job::Device>(1); };
  machine.tpus = [](const cli::Environment& /*workers*/) { return job::Tpus{.devices = {"0"}}; };
  request.line.settings.remove("numa-binding");
  request.line.settings.remove("virtual-local-rank");
  return plan_job(request, machine);
}

}  // namespace

std::optional<job::RemoteSpec> plan_remote(const PlanInput& input) {
  const job::Machine& machine = input.machine;
  job::RemoteSpec spec{.id = machine.fresh_id,
                       .environment = machine.environment,
                       .request = {.line = input.line, .folder = machine.folder, .secret = machine.fresh_secret}};
  if (const auto hosts = host_option(input.settings)) {
    if (input.settings.find("host-discovery-script")) {
      spec.discovery = plan_discovery(input, *hosts);
    } else {
      spec.nodes = plan_nodes(input, *hosts);
    }
    spec.node_count = spec.discovery ? config::node_limit : static_cast<int>(spec.nodes.size());
    plan_ssh(input, *hosts, spec);
  } else if (spec.node_count = nodes_in_allocation(input); spec.node_count > 0) {
    plan_srun(machine, spec);
  } else {
    return std::nullopt;
  }

  if (machine.folder.empty())
    throw cli::UsageError("the working folder has been removed; change to one that all nodes have");
  cli::Settings& settings = spec.request.line.settings = input.settings;
  for (const auto& [name, value] : added_variables(input)) {
    settings.add("env", {fmt::format("{}={}", name, value), "-x"});
  }
  for (const char* name : {"hosts", "hostfile", "env-file", "config", "config-file", "secret-file", "slots-per-host",
                           "ssh-port", "ssh-identity-file", "nnodes", "blacklist-cooldown-range"}) {
    settings.remove(name);
  }
  settings.add("nnodes", {node_count_text(input, spec), "the node count"});
  if (spec.node_count == 1) keep_to_one_node(spec);
  spec.first = plan_first_node(spec, machine);
  return spec;
}

job::LaunchRequest request_for(const job::RemoteSpec& spec, const config::Host& host, job::PresetRank preset) {
  job::LaunchRequest request = spec.request;
  request.preset = std::move(preset);
  if (!elastic_option(request.line.settings)) request.line.settings.remove("num-proc");
  if (host.slots)
    request.line.settings.add("nproc-per-node", {std::to_string(*host.slots), "the slots of " + host.name});
  if (!host.user.empty()) {
    for (const char* name : account_names) request.environment.erase(name);
  }
  return request;
}

}  // namespace idistrun::plan
