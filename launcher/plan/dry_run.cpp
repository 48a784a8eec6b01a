// What --dry-run prints.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "launcher/config/hosts.hpp"
#include "launcher/job/worker.hpp"
#include "launcher/plan/plan.hpp"
#include "runtime/base/loopback.hpp"
#include "runtime/base/variables.hpp"

namespace idistrun::plan {
namespace {

// A million ranks would take gigabytes. One node with the most workers fits.
constexpr std::size_t detail_limit = std::size_t{4} << 20;

job::RankAssignment likely_assignment(const job::JobSpec& spec) {
  const job::RendezvousSpec& nodes = spec.rendezvous;
  auto assignment = job::even_assignment(spec, nodes.node_rank.value_or(0), nodes.max_nodes, nodes.host, nodes.port);
  if (nodes.max_nodes == 1) assignment.interface = "lo";
  assignment.tpu_slice.hosts = {"localhost"};
  return assignment;
}

std::string describe_registry(const job::RegistrySpec& spec) {
  if (!spec.path.empty()) return "the file " + cli::shell_line({spec.path});
  std::string list;
  for (const auto& [host, port] : spec.endpoints) {
    list += fmt::format("{}{}://{}:{}", list.empty() ? "" : ",", spec.uses_tls ? "https" : "http",
                        config::is_ipv6(host) ? "[" + host + "]" : host, port);
  }
  return "etcd at " + list;
}

std::string describe_nodes(const job::JobSpec& spec, const job::RankAssignment& assignment) {
  const job::RendezvousSpec& nodes = spec.rendezvous;
  const std::string port = nodes.port == 0 ? "a free port" : fmt::format("port {}", nodes.port);
  if (nodes.max_nodes == 1)
    return fmt::format("nodes: 1 ({}), on {}, {}\n", spec.hostname,
                       idist::is_loopback(nodes.host) ? "loopback" : "all addresses", port);
  const std::string least = nodes.min_nodes == nodes.max_nodes ? "" : fmt::format("{} to ", nodes.min_nodes);
  std::string where = nodes.registry ? "through " + describe_registry(*nodes.registry) + ", and listen on " + port
                                     : fmt::format("at {}, {}", nodes.host, port);
  for (const auto& [host, number] : nodes.more_endpoints) where += fmt::format(", or at {}, port {}", host, number);
  return fmt::format(
      "nodes: {}{}, which meet {}\nthis node: {}, {}node rank {}; the figures below assume {} "
      "workers on every node\n",
      least, nodes.max_nodes, where, spec.hostname, nodes.node_rank ? "" : "shown as ", assignment.node_rank,
      spec.workers);
}

// Goes on from `text`.
std::string with_workers(std::string text, const job::JobSpec& spec, const job::RankAssignment& assignment) {
  if (spec.preload && text.size() <= detail_limit)
    text += fmt::format("preload: {}\n", fmt::join(spec.preload->modules, ", "));
  for (int local_rank = 0; local_rank < spec.workers; ++local_rank) {
    if (text.size() > detail_limit) {
      text += fmt::format("ranks {} to {}: not shown\n", assignment.first_rank + local_rank,
                          assignment.first_rank + spec.workers - 1);
      break;
    }
    text += fmt::format("rank {}: {}\n", assignment.first_rank + local_rank,
                        cli::shell_line(job::worker_command(spec, local_rank)));
    if (!spec.cpu_sets.empty()) text += fmt::format("    on CPUs {}\n", fmt::join(spec.cpu_sets[local_rank], ","));
    for (const auto& [name, value] : job::worker_variables(spec, assignment, local_rank, "")) {
      const bool open = (name == idist::variables::master_port && assignment.store_port == 0) || name == "PMI_PORT" ||
                        name == job::tpu_variables::session ||
                        (name == job::tpu_variables::addresses && assignment.node_count > 1) ||
                        name.starts_with("PMIX_SERVER_") || name.ends_with("_backing_directory") ||
                        (name == idist::variables::error_file && spec.output.keeps_files);
      text += fmt::format("    {}={}\n", name, open ? "(chosen at the start)" : cli::shell_line({value}));
    }
  }
  return text;
}

}  // namespace

std::string describe_job(const job::JobSpec& spec) {
  const job::RankAssignment assignment = likely_assignment(spec);
  return with_workers(describe_nodes(spec, assignment), spec, assignment);
}

std::string describe_job(const job::RemoteSpec& spec) {
  job::JobSpec node = spec.first;
  if (spec.discovery) {
    node.rendezvous.max_nodes = 1;
    return with_workers(fmt::format("nodes: those that {} prints, which is not run now\nnode 0, if it is alone:\n",
                                    spec.discovery->command),
                        node, likely_assignment(node));
  }
  job::RankAssignment assignment = likely_assignment(node);
  if (spec.nodes.empty() || !spec.nodes[0].host.slots) {
    std::string text = fmt::format("nodes: {}", spec.node_count);
    for (const job::RemoteSpec::Node& each : spec.nodes) text += " " + each.host.name;
    return with_workers(text + "\nnode 0, if every node has as many workers:\n", node, assignment);
  }

  assignment.node_sizes.clear();
  for (int room = node.rendezvous.max_workers.value_or(config::job_worker_limit);
       room > 0 && std::ssize(assignment.node_sizes) < assignment.node_count; room -= assignment.node_sizes.back()) {
    assignment.node_sizes.push_back(std::min(room, *spec.nodes[assignment.node_sizes.size()].host.slots));
  }
  assignment.node_count = static_cast<int>(assignment.node_sizes.size());
  assignment.world_size = assignment.role_size =
      std::accumulate(assignment.node_sizes.begin(), assignment.node_sizes.end(), 0);
  node.cpu_sets.clear();
  std::string text = fmt::format("nodes: {}\n", spec.node_count);
  for (int spare = assignment.node_count; spare < spec.node_count; ++spare)
    text += "spare: " + spec.nodes[spare].host.name + "\n";
  for (; assignment.node_rank < assignment.node_count; ++assignment.node_rank) {
    node.hostname = spec.nodes[assignment.node_rank].host.name;
    node.workers = assignment.node_sizes[assignment.node_rank];
    text += fmt::format("node {}: {}\n", assignment.node_rank, node.hostname);
    text = with_workers(std::move(text), node, assignment);
    assignment.role_first_rank = assignment.first_rank += node.workers;
  }
  return text;
}

}  // namespace idistrun::plan
