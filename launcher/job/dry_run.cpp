#include "launcher/job/dry_run.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "launcher/job/worker.hpp"
#include "runtime/contract/variables.hpp"

namespace idistrun::job {
namespace {

Seat likely_seat(const JobSpec& spec) {
  const RendezvousSpec& nodes = spec.rendezvous;
  const int node_rank = nodes.node_rank.value_or(0);
  return {.max_restarts = spec.max_restarts,
          .node_rank = node_rank,
          .node_count = nodes.max_nodes,
          .first_rank = node_rank * spec.workers,
          .world_size = nodes.max_nodes * spec.workers,
          .role_first_rank = node_rank * spec.workers,
          .role_size = nodes.max_nodes * spec.workers,
          .store_address = nodes.host,
          .store_port = nodes.port,
          .launcher_serves_store = nodes.launcher_serves_store,
          .interface = nodes.max_nodes == 1 ? "lo" : ""};
}

std::string describe_nodes(const JobSpec& spec, const Seat& seat) {
  const RendezvousSpec& nodes = spec.rendezvous;
  const std::string port = nodes.port == 0 ? "a free port" : fmt::format("port {}", nodes.port);
  if (nodes.max_nodes == 1) return fmt::format("nodes: 1 ({}), on loopback, {}\n", spec.hostname, port);
  const std::string least = nodes.min_nodes == nodes.max_nodes ? "" : fmt::format("{} to ", nodes.min_nodes);
  return fmt::format(
      "nodes: {}{}, which meet at {}, {}\nthis node: {}, {}node rank {}; the figures below assume {} "
      "workers on every node\n",
      least, nodes.max_nodes, nodes.host, port, spec.hostname, nodes.node_rank ? "" : "shown as ", seat.node_rank,
      spec.workers);
}

}  // namespace

std::string describe_job(const JobSpec& spec) {
  const Seat seat = likely_seat(spec);
  std::string text = describe_nodes(spec, seat);
  for (int local_rank = 0; local_rank < spec.workers; ++local_rank) {
    text += fmt::format("rank {}: {}\n", seat.first_rank + local_rank, shell_line(worker_command(spec, local_rank)));
    if (!spec.cpu_sets.empty()) text += fmt::format("    on CPUs {}\n", fmt::join(spec.cpu_sets[local_rank], ","));
    for (const auto& [name, value] : worker_variables(spec, seat, local_rank, "")) {
      const bool open = (name == idist::variables::master_port && seat.store_port == 0) ||
                        (name == idist::variables::error_file && spec.output.keeps_files);
      text += fmt::format("    {}={}\n", name, open ? "(chosen at the start)" : shell_line({value}));
    }
  }
  return text;
}

}  // namespace idistrun::job
