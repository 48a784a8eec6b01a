// How many nodes there are, where they meet, and how they tell their job from another.
#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <climits>
#include <tuple>

#include "launcher/config/endpoints.hpp"
#include "launcher/plan/plan.hpp"
#include "runtime/base/loopback.hpp"

namespace idistrun::plan {
namespace {

using namespace std::chrono_literals;
using Backend = job::RendezvousSpec::Backend;

constexpr std::size_t secret_size_limit = std::size_t{64} << 10;
constexpr std::array scheduler_variables{"SLURM_NODEID", "JOB_COMPLETION_INDEX", "OMPI_COMM_WORLD_RANK", "PMI_RANK"};

// All that torchrun knows, so that only a typo gets a notice.
constexpr std::array conf_keys{"timeout",           "join_timeout", "last_call_timeout",   "close_timeout",
                               "heartbeat_timeout", "read_timeout", "keep_alive_interval", "keep_alive_max_attempt",
                               "is_host",           "store_type",   "use_libuv",           "cas_backoff_max_seconds"};

void plan_node_count(const cli::Settings& settings, job::RendezvousSpec& spec) {
  const auto setting = settings.find("nnodes");
  if (!setting) return;
  std::tie(spec.min_nodes, spec.max_nodes) = node_bounds(*setting);
  spec.is_elastic = spec.max_nodes > 1 && setting->value.find(':') != std::string::npos;
  if (spec.max_nodes > 1 && settings.is_on("standalone"))
    setting->reject("--standalone means one node; leave one of them out");
}

int default_port(const job::RendezvousSpec& spec) { return spec.backend == Backend::c10d ? 29400 : 29500; }

// In an elastic job it only orders the nodes, since they are renumbered when one leaves.
void adopt_rank(const job::PresetRank& preset, job::RendezvousSpec& spec) {
  (spec.is_elastic ? spec.scheduler_order : spec.node_rank) = preset.node_rank;
}

// Takes the address and the port from the preset, unless the user has given them.
void adopt_preset(const job::PresetRank& preset, bool has_port, job::RendezvousSpec& spec) {
  if (spec.host.empty()) {
    spec.host = preset.hosts.front();
    spec.more_hosts.assign(preset.hosts.begin() + 1, preset.hosts.end());
    adopt_rank(preset, spec);
    spec.is_host = preset.listens;
  }
  if (has_port) return;
  const std::vector<int> ports = idist::slurm::ports_for(preset.job);
  spec.port = ports.front();
  spec.more_ports.assign(ports.begin() + 1, ports.end());
}

void plan_endpoint(const PlanInput& input, const std::optional<job::PresetRank>& preset, job::RendezvousSpec& spec) {
  const cli::Settings& settings = input.settings;
  auto address = settings.find("master-addr");
  auto port = settings.find("master-port");
  std::vector<config::HostPort> endpoints;
  if (const auto list = settings.find("rdzv-endpoint")) {
    for (const std::string& text : config::endpoint_texts(*list))
      endpoints.push_back(config::parse_endpoint(*list, text));
    spec.host = endpoints[0].host;
    if (endpoints[0].port) port = endpoints[0].port;
  }
  // Over ssh, those variables are the remote launcher's, and left from some other job.
  if (spec.max_nodes > 1 && input.persona != Persona::torchrun && !input.has_preset()) {
    const auto exported = input.variable("MASTER_ADDR");
    // Loopback cannot serve a step's nodes. It is left from a job on one node.
    if (!address && exported && !(preset && idist::is_loopback(exported->value))) address = exported;
    // With c10d, scripts often export a MASTER_PORT that torchrun never uses, and give the endpoint no port.
    if (!port && (spec.host.empty() || spec.backend == Backend::fixed)) {
      port = input.variable("MASTER_PORT");
    }
  }
  if (spec.host.empty() && address) spec.host = config::checked_host(*address, address->value);
  if (port) spec.port = port->integer(spec.max_nodes == 1 ? 0 : 1, config::highest_port);

  // Nodes from outside the step could not guess its port.
  const bool is_open = !spec.host.empty() && (spec.is_elastic || input.persona == Persona::torchrun);
  if (!settings.is_on("standalone")) spec.stated_host = spec.host;
  if (preset && spec.max_nodes > 1) {
    if (idist::means_localhost(spec.host) && endpoints.size() <= 1) spec.host.clear();
    adopt_preset(*preset, port || is_open, spec);
  }
  if (spec.max_nodes == 1) spec.host = spec.stated_host;
  if (spec.host.empty()) spec.host = "127.0.0.1";
  if (spec.max_nodes > 1 && spec.port == 0) spec.port = default_port(spec);

  // An endpoint's port must not depend on its position in the list, which may differ from node to node.
  const auto stated = settings.find("master-port");
  for (std::size_t i = 1; i < endpoints.size() && spec.max_nodes > 1; ++i) {
    const auto own = endpoints[i].port ? endpoints[i].port : endpoints[0].port ? stated : std::nullopt;
    const int fallback = endpoints[0].port ? default_port(spec) : spec.port;
    spec.more_endpoints.emplace_back(endpoints[i].host, own ? own->integer(1, config::highest_port) : fallback);
  }
  if (!preset || preset->contacts.empty()) return;
  // The job is under way, so this node must not gather another, even if the address is its own.
  spec.is_host = false;
  for (const std::string& host : preset->contacts) spec.more_endpoints.emplace_back(host, spec.port);
}

// With a registry, the endpoint is the registry's.
void plan_own_port(const cli::Settings& settings, const std::optional<job::PresetRank>& preset,
                   job::RendezvousSpec& spec) {
  spec.host = "127.0.0.1";
  if (!spec.registry) return;
  const auto port = settings.find("master-port");
  spec.port = port ? port->integer(1, config::highest_port) : default_port(spec);
  if (preset) adopt_rank(*preset, spec);
}

void plan_conf(const PlanInput& input, job::RendezvousSpec& spec, std::vector<std::string>& notices) {
  const cli::Settings& settings = input.settings;
  const auto timeout = input.find("start-timeout", "HOROVOD_START_TIMEOUT");
  spec.join_timeout = input.persona == Persona::horovodrun ? 30s : spec.backend == Backend::c10d ? 600s : 900s;
  if (timeout) spec.join_timeout = timeout->duration();
  if (elastic_option(settings)) spec.join_timeout = 600s;
  const auto elastic_timeout = input.find("elastic-timeout", "HOROVOD_ELASTIC_TIMEOUT");
  if (elastic_timeout && spec.is_elastic) spec.join_timeout = elastic_timeout->duration();
  // Over ssh, the remote launcher has already waited for the slow hosts.
  spec.last_call = input.has_preset() ? 2s : 30s;
  const config::Conf conf = config::parse_conf(settings);
  for (const auto& [key, value] : conf) {
    if (key == "join_timeout" ||
        (key == "timeout" && (spec.backend == Backend::fixed || !conf.contains("join_timeout")))) {
      spec.join_timeout = value.duration();
    }
    if (key == "last_call_timeout") spec.last_call = value.duration();
    if (key == "is_host") spec.is_host = value.boolean();
    if (std::ranges::count(conf_keys, key) == 0 &&
        !(is_etcd_key(key) && settings.text("rdzv-backend").starts_with("etcd"))) {
      notices.push_back(value.origin +
                        " is ignored; the keys that count are join_timeout, last_call_timeout and is_host");
    }
  }
}

void plan_identity(const PlanInput& input, const std::optional<job::PresetRank>& preset, job::RendezvousSpec& spec) {
  const cli::Settings& settings = input.settings;
  // torchrun ignores the node rank under c10d, which one node with no port gets too. Scripts get away with any there.
  const bool is_portless = spec.max_nodes == 1 && !settings.find("master-port") && !settings.find("rdzv-endpoint");
  const bool ignores_rank = spec.backend == Backend::c10d || is_portless;
  if (const auto rank = settings.find("node-rank")) {
    const int number = rank->integer(ignores_rank ? INT_MIN : 0, INT_MAX);
    if (number >= 0 && number < spec.max_nodes) spec.node_rank = number;
    if (!spec.node_rank && !ignores_rank) {
      rank->reject(fmt::format("it must be below --nnodes, which is {}", spec.max_nodes));
    }
  }
  for (const char* name : scheduler_variables) {
    const auto order = input.variable(name);
    if (order && !spec.scheduler_order) spec.scheduler_order = cli::parse_integer(order->value, 0, INT_MAX);
  }
  if (input.has_preset()) adopt_rank(*preset, spec);

  spec.run_id = settings.text("rdzv-id", "none");
  // Other steps may be meant to join a job that is not full yet.
  if (preset && spec.run_id == "none" && (!spec.is_elastic || !spec.more_ports.empty() || input.request)) {
    spec.run_id = preset->job;
  }
  if (spec.run_id.size() > job::name_limit) {
    settings.find("rdzv-id")->reject(fmt::format("the limit is {} bytes", job::name_limit));
  }
  if (spec.run_id != "none") {
    spec.stated_run_id = spec.run_id;
  } else if (settings.is_on("standalone") || (is_portless && spec.backend == Backend::fixed)) {
    spec.run_id = input.machine.fresh_id;
  }
}

// Several launchers on one machine look like this too, so whoever states how long to wait gets that wait.
bool expects_node_0_here(const PlanInput& input, const job::RendezvousSpec& spec) {
  const config::Conf conf = config::parse_conf(input.settings);
  const bool states_wait =
      conf.contains("timeout") || conf.contains("join_timeout") || input.settings.find("start-timeout");
  const auto rank = spec.node_rank ? (spec.backend == Backend::fixed ? spec.node_rank : 0) : spec.scheduler_order;
  return spec.min_nodes > 1 && rank > 0 && !states_wait && !spec.is_host && !spec.registry &&
         idist::means_localhost(spec.host) && spec.more_endpoints.empty();
}

std::string plan_secret(const PlanInput& input) {
  if (input.request) return input.request->secret;
  const auto given = input.settings.all("secret-file");
  const auto file = input.settings.find("secret-file");
  if (!given.empty() && !file) given.back().reject("expected a file");
  const auto variable = input.variable("IDIST_SECRET");
  const std::string secret = secret_in(file ? input.read(*file, secret_size_limit) : variable ? variable->value : "");
  if (file && secret.empty()) file->reject("the file is empty; fill it with: head -c 32 /dev/urandom | base64");
  return secret;
}

void plan_network(const PlanInput& input, job::RendezvousSpec& spec) {
  const cli::Settings& settings = input.settings;
  if (const auto address = settings.find("local-addr"))
    spec.local_address = config::checked_host(*address, address->value);
  for (const cli::Setting& setting : settings.all("network-interface")) {
    for (const std::string& name : cli::split(setting.value, ',')) {
      if (!input.machine.has_interface(name)) {
        setting.reject("this machine has no such interface; 'ip -br address' lists them");
      }
      spec.interfaces += (spec.interfaces.empty() ? "" : ",") + name;
    }
  }
  for (const cli::Setting& setting : settings.all("store-allow")) {
    for (const std::string& network : cli::split(setting.value, ',')) {
      const auto parts = cli::split(network, '/');
      const int bits = !parts.empty() && config::is_address(AF_INET6, parts[0]) ? 128 : 32;
      if (parts.empty() || !config::is_address(bits == 128 ? AF_INET6 : AF_INET, parts[0]) || parts.size() > 2 ||
          (parts.size() == 2 && !cli::parse_integer(parts[1], 0, bits))) {
        setting.reject("expected an address or a network, such as 10.0.0.0/8");
      }
      spec.store_networks.push_back(parts.size() == 2 ? parts[0] + "/" + parts[1] : parts[0]);
    }
  }
  const auto unshared = input.variable("TORCH_DISABLE_SHARE_RDZV_TCP_STORE");
  spec.launcher_serves_store =
      settings.find("store") ? settings.choice("store") == "launcher" : !unshared || unshared->value != "1";
  if (const auto trust = input.find("trust-network", "IDIST_TRUST_NETWORK")) spec.trusts_network = trust->boolean();
  const auto timeout = settings.find("node-timeout");
  spec.node_timeout = timeout ? timeout->duration() : 60s;
  if (spec.node_timeout == 0s) timeout->reject("expected a time above zero");
}

}  // namespace

std::string secret_in(std::string_view content) {
  return std::string(cli::trimmed(content.substr(content.starts_with("\xef\xbb\xbf") ? 3 : 0)));
}

std::pair<int, int> node_bounds(const cli::Setting& nnodes) {
  const auto bounds = cli::split(nnodes.value, ':');
  const auto low =
      bounds.empty() || bounds.size() > 2 ? std::nullopt : cli::parse_integer(bounds.front(), 1, config::node_limit);
  const auto high = low ? cli::parse_integer(bounds.back(), *low, config::node_limit) : std::nullopt;
  if (!high) nnodes.reject(fmt::format("expected N or MIN:MAX, from 1 to {}", config::node_limit));
  return {*low, *high};
}

job::RendezvousSpec plan_rendezvous(const PlanInput& input, std::vector<std::string>& notices) {
  job::RendezvousSpec spec;
  plan_node_count(input.settings, spec);
  plan_elastic(input.settings, spec);
  const auto preset = input.has_preset() ? input.request->preset : plan_step(input, spec);
  if (preset) spec.preset_job = preset->job;
  if (input.settings.choice("rdzv-backend") != "static" || input.settings.is_on("standalone"))
    spec.backend = Backend::c10d;
  if (plan_registry(input, spec, notices)) {
    plan_own_port(input.settings, preset, spec);
  } else {
    plan_endpoint(input, preset, spec);
  }
  plan_conf(input, spec, notices);
  plan_identity(input, preset, spec);
  plan_network(input, spec);
  spec.secret = plan_secret(input);
  spec.is_closed = input.request || !spec.more_ports.empty();
  spec.expects_node_0_here = !preset && expects_node_0_here(input, spec);
  return spec;
}

}  // namespace idistrun::plan
