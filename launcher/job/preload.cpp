#include "launcher/job/preload.hpp"

#include "launcher/job/worker.hpp"

namespace idistrun::job {
namespace {

// For two values of `number`, the assignments differ in all that a rendezvous could settle in more than one way.
RankAssignment made_up_assignment(const JobSpec& spec, int number) {
  RankAssignment assignment{.generation = number,
                            .restarts = number,
                            .max_restarts = spec.max_restarts,
                            .world_size = spec.workers,
                            .role_size = spec.workers,
                            .node_sizes = {spec.workers},
                            .master_addr = std::to_string(number),
                            .master_port = number,
                            .store_address = std::to_string(number),
                            .store_port = number,
                            .launcher_serves_store = spec.rendezvous.launcher_serves_store,
                            .interface = std::to_string(number)};
  if (spec.rendezvous.max_nodes == 1 || number == 0) return assignment;
  ++assignment.max_restarts;
  assignment.node_rank = 1;
  assignment.node_count = 2;
  assignment.first_rank = assignment.role_first_rank = spec.workers;
  assignment.world_size = assignment.role_size = 2 * spec.workers;
  assignment.node_sizes.push_back(spec.workers);
  assignment.launcher_serves_store = !assignment.launcher_serves_store;
  return assignment;
}

}  // namespace

SharedVariables shared_variables(const JobSpec& spec) {
  const cli::Environment one = worker_variables(spec, made_up_assignment(spec, 0), 0, "0");
  const cli::Environment other = worker_variables(spec, made_up_assignment(spec, 1), spec.workers - 1, "1");
  SharedVariables shared;
  // The second has every name of the first, since its world is no smaller.
  for (const auto& [name, value] : other) {
    // An import that found PMI_FD would talk MPI on the server's own socket.
    if (one.contains(name) && one.at(name) == value && !name.starts_with("PMI_")) {
      shared.common.emplace(name, value);
    } else {
      shared.varying.insert(name);
    }
  }
  return shared;
}

bool arguments_vary(const JobSpec& spec) { return worker_command(spec, 0) != worker_command(spec, spec.workers - 1); }

std::string preload_refusal(const std::string& reason) { return "starting workers without --preload: " + reason; }

}  // namespace idistrun::job
