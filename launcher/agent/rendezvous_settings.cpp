#include "launcher/agent/rendezvous_settings.hpp"

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "launcher/diagnosis/verdict.hpp"
#include "launcher/machine/this_machine.hpp"
#include "launcher/plan/plan.hpp"
#include "rendezvous/net/address.hpp"
#include "rendezvous/net/key_file.hpp"
#include "rendezvous/registry/etcd.hpp"
#include "rendezvous/registry/shared_file.hpp"

namespace idistrun::agent {
namespace {

using namespace std::chrono_literals;
using Backend = job::RendezvousSpec::Backend;
using Hosting = net::SearchPlan::Hosting;

// A node that cannot run the program joins all the same, so that every node gives its verdict, but does not wait long.
constexpr auto doomed_join_timeout = 10s;

Hosting hosting(const job::RendezvousSpec& nodes) {
  // Under torchrun, c10d jobs with different ids can share an endpoint.
  if (nodes.max_nodes == 1) return nodes.backend == Backend::c10d ? Hosting::alone_any_port : Hosting::alone;
  if (nodes.is_host) return *nodes.is_host ? Hosting::always : Hosting::never;
  return nodes.backend == Backend::fixed && nodes.node_rank == 0 ? Hosting::if_called : Hosting::if_owner;
}

cli::Duration join_timeout(const job::JobSpec& spec) {
  if (spec.rendezvous.max_nodes == 1) return 24h;  // nobody to wait for, so no timeout may cut in
  const cli::Duration timeout = spec.rendezvous.join_timeout;
  return spec.program.start_error ? std::min<cli::Duration>(timeout, doomed_join_timeout) : timeout;
}

net::Secret own_key(const job::RendezvousSpec& nodes) {
  const std::string path = net::key_file_path();
  const auto read = [path, key = std::make_shared<std::string>()] {
    if (key->empty()) *key = plan::secret_in(net::read_key_file(path));
    if (key->empty()) throw std::runtime_error(path + " is empty; remove it, and a new key is made");
    return *key;
  };
  const auto is_local = [](const auto& endpoint) { return net::means_localhost(endpoint.first); };
  const bool may_be_local =
      nodes.max_nodes == 1 || (!nodes.registry && nodes.preset_job.empty() && net::means_localhost(nodes.host) &&
                               std::ranges::all_of(nodes.more_endpoints, is_local));
  return {may_be_local ? net::Secret::Use::between_machines : net::Secret::Use::always, read,
          "\n    this node's is " + path + ". If it is the same user's job, copy that file to the other nodes, " +
              "or give all the same --secret-file or IDIST_SECRET, or all --trust-network"};
}

net::Secret secret_of(const job::JobSpec& spec) {
  const job::RendezvousSpec& nodes = spec.rendezvous;
  net::Secret secret;
  if (!nodes.secret.empty()) {
    secret = net::Secret::of(nodes.secret);
    secret.remedy = "; give all the same --secret-file or IDIST_SECRET";
  } else if (!nodes.trusts_network) {
    secret = own_key(nodes);
  }
  if (nodes.is_closed) secret.job = nodes.preset_job;
  return secret;
}

std::string advice(const job::JobSpec& spec) {
  if (spec.program.start_error) return "the job will fail: " + spec.program.start_error->text;
  if (spec.rendezvous.registry) return "on the other nodes, run: " + spec.line_for_other_nodes;
  const std::string& host = spec.rendezvous.host;
  if (!spec.rendezvous.preset_job.empty()) {
    return "every node must reach " + net::join_host_port(host, spec.rendezvous.port) +
           "; --master-addr and --master-port choose another way";
  }
  if (!net::means_localhost(host)) return "on the other nodes, run: " + spec.line_for_other_nodes;
  return "for the other nodes, run: " + spec.line_for_other_nodes + "\n    " + host +
         " leads only to this machine; on other machines, give its name, " + spec.hostname + ", in its place";
}

net::SearchPlan meeting(const job::JobSpec& spec) {
  const job::RendezvousSpec& nodes = spec.rendezvous;
  return {nodes.host,      nodes.port,       hosting(nodes),   spec.hostname,
          secret_of(spec), nodes.more_hosts, nodes.more_ports, nodes.more_endpoints};
}

membership::Hello hello(const job::JobSpec& spec) {
  const job::RendezvousSpec& nodes = spec.rendezvous;
  return {.id = machine::random_digits(16),
          .bounds = {nodes.min_nodes, nodes.max_nodes, nodes.is_elastic, nodes.min_workers,
                     nodes.max_workers.value_or(membership::world_size_limit)},
          .node_timeout = nodes.node_timeout,
          .run_id = nodes.stated_run_id,
          .role = spec.role,
          .program = spec.program.name,
          .host = spec.hostname,
          .workers = spec.workers,
          .node_rank = nodes.node_rank.value_or(membership::unstated),
          .insists = nodes.backend == Backend::fixed,
          .scheduler_order = nodes.scheduler_order.value_or(membership::unstated),
          .advertised_address = nodes.max_nodes == 1 ? "" : nodes.local_address,
          .can_run = !spec.program.start_error};
}

std::vector<membership::Contact> endpoints(const job::RendezvousSpec& nodes) {
  std::vector<membership::Contact> contacts{{.host = nodes.host, .address = nodes.host, .port = nodes.port}};
  for (const auto& [host, port] : nodes.more_endpoints)
    contacts.push_back({.host = host, .address = host, .port = port});
  return contacts;
}

}  // namespace

net::RendezvousDriver::Settings driver_settings(const job::JobSpec& spec) {
  const job::RendezvousSpec& nodes = spec.rendezvous;
  const bool has_registry = nodes.registry.has_value();
  return {.search = meeting(spec),
          .membership = {.hello = hello(spec),
                         .endpoints = endpoints(nodes),
                         .has_registry = has_registry,
                         .advice = advice(spec),
                         .join_timeout = join_timeout(spec),
                         .last_call = nodes.last_call,
                         .time_limit = spec.time_limit,
                         .first_workers = nodes.first_workers,
                         .max_restarts = spec.max_restarts,
                         .restart_policy = {spec.policy.longest_restart_pause, spec.policy.same_failure_limit,
                                            spec.policy.fatal_codes},
                         .max_regroupings = nodes.max_regroupings,
                         .serves_store = nodes.launcher_serves_store,
                         .judge = diagnosis::decide,
                         .time_of_day = std::chrono::floor<membership::Duration>(
                             std::chrono::system_clock::now().time_since_epoch())},
          // Otherwise the job's one port leads to the coordinator for as long as the job lasts.
          .has_peer_port = nodes.max_nodes > 1 && (nodes.is_elastic || has_registry || !nodes.launcher_serves_store),
          // Node 0 of an elastic job does not listen while it preloads.
          .expects_node_0_here = nodes.expects_node_0_here && !(nodes.is_elastic && spec.preload)};
}

// A node that was cut off gives up before the entry of a finished job vanishes, and so never revives that job.
registry::RegistryTiming registry_timing(const job::JobSpec& spec) {
  const membership::Timing timing(spec.rendezvous.node_timeout);
  return {.lifetime = spec.rendezvous.join_timeout + 2 * timing.vacated(),
          .timeout = std::clamp<cli::Duration>(timing.lease() / 3, 500ms, membership::call_timeout)};
}

std::unique_ptr<registry::Registry> open_registry(const boost::asio::any_io_executor& executor,
                                                  const job::JobSpec& spec, registry::RegistryTiming timing) {
  if (!spec.rendezvous.registry) return nullptr;
  const job::RegistrySpec& where = *spec.rendezvous.registry;
  const std::string& name = spec.rendezvous.stated_run_id;
  if (!where.path.empty()) return registry::open_shared_file(executor, where.path, name, timing);
  registry::EtcdConfig config{where.endpoints, where.prefix + "/run_" + (name.empty() ? "none" : name)};
  if (where.uses_tls) config.tls = {where.authority_file, where.certificate_file, where.key_file};
  return registry::open_etcd(executor, config, timing);
}

job::RankAssignment assignment(const job::JobSpec& spec, const membership::Launch& launch) {
  const auto& [start, route] = launch;
  auto interface = start.node_count > 1 ? net::interface_of(spec.rendezvous.local_address) : std::nullopt;
  if (!interface) interface = net::interface_of(route.own_address);
  std::vector<int> sizes;
  for (const membership::Run& run : start.layout) sizes.insert(sizes.end(), run.nodes, run.workers);
  if (std::ssize(sizes) != start.node_count || start.place.node_rank >= start.node_count) {
    throw std::runtime_error("the coordinator sent a layout that does not fit the job");
  }
  return {.generation = start.generation,
          .restarts = start.restarts,
          .max_restarts = start.max_restarts,
          .node_rank = start.place.node_rank,
          .node_count = start.node_count,
          .first_rank = start.place.first_rank,
          .world_size = start.world_size,
          .role_first_rank = start.role_first_rank,
          .role_size = start.role_size,
          .node_sizes = sizes,
          .launcher_serves_store = start.serves_store,
          .interface = interface.value_or("")};
}

std::vector<std::string> overruled_options(const job::JobSpec& spec, const membership::Start& start) {
  std::vector<std::string> notices;
  if (spec.max_restarts != 0 && spec.max_restarts != start.max_restarts) {
    notices.push_back("the job has the listening node's --max-restarts, which is " +
                      std::to_string(start.max_restarts));
  }
  if (spec.output.stdin_rank >= start.world_size) {
    notices.push_back("--stdin has no effect: the job's last rank is " + std::to_string(start.world_size - 1));
  }
  return notices;
}

}  // namespace idistrun::agent
