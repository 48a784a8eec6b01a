#include "launcher/job/worker.hpp"

#include <algorithm>
#include <cctype>

#include "launcher/job/mpi_variables.hpp"
#include "runtime/base/variables.hpp"

namespace idistrun::job {

using std::to_string;

namespace {

void add_horovod(const JobSpec& spec, const RankAssignment& assignment, int local_rank, cli::Environment& variables) {
  // Horovod crosses only the nodes that have this local rank.
  const auto having_it = [&](int nodes) {
    return std::count_if(assignment.node_sizes.begin(), assignment.node_sizes.begin() + nodes,
                         [&](int n) { return n > local_rank; });
  };
  // It becomes part of a URL, and must differ even between nodes on one machine.
  std::string name = spec.hostname;
  std::erase_if(name, [](char c) { return !std::isalnum(static_cast<unsigned char>(c)) && c != '-' && c != '.'; });
  const std::string interfaces = spec.rendezvous.interfaces.empty() ? assignment.interface : spec.rendezvous.interfaces;
  variables.insert({{"HOROVOD_RANK", to_string(assignment.first_rank + local_rank)},
                    {"HOROVOD_SIZE", to_string(assignment.world_size)},
                    {"HOROVOD_LOCAL_RANK", to_string(local_rank)},
                    {"HOROVOD_LOCAL_SIZE", to_string(spec.workers)},
                    {"HOROVOD_CROSS_RANK", to_string(having_it(assignment.node_rank))},
                    {"HOROVOD_CROSS_SIZE", to_string(having_it(assignment.node_count))},
                    {"HOROVOD_HOSTNAME", name + "-" + to_string(assignment.node_rank)},
                    {"HOROVOD_GLOO_RENDEZVOUS_ADDR", assignment.store_address},
                    {"HOROVOD_GLOO_RENDEZVOUS_PORT", to_string(assignment.store_port)}});
  // Left to itself, Horovod takes MPI if it was built with that, and else Gloo.
  if (spec.serves_horovod) {
    variables.insert({{"HOROVOD_CONTROLLER", "gloo"}, {"HOROVOD_CPU_OPERATIONS", "gloo"}, {"PYTHONUNBUFFERED", "1"}});
  }
  if (!interfaces.empty()) variables.emplace("HOROVOD_GLOO_IFACE", interfaces.substr(0, interfaces.find(',')));
}

// For two values of `number`, the assignments differ in all that a rendezvous could settle in more than one way.
RankAssignment made_up_assignment(const JobSpec& spec, int number) {
  const int node_rank = spec.rendezvous.max_nodes == 1 ? 0 : number;
  RankAssignment assignment = even_assignment(spec, node_rank, node_rank + 1, std::to_string(number), number);
  assignment.generation = assignment.restarts = number;
  assignment.interface = assignment.tpu_slice.session = std::to_string(number);
  assignment.tpu_slice.hosts.assign(assignment.node_count, "localhost");
  if (node_rank == 0) return assignment;
  ++assignment.max_restarts;
  assignment.launcher_serves_store = !assignment.launcher_serves_store;
  return assignment;
}

}  // namespace

RankAssignment even_assignment(const JobSpec& spec, int node_rank, int node_count, const std::string& address,
                               int port) {
  return {.max_restarts = spec.max_restarts,
          .node_rank = node_rank,
          .node_count = node_count,
          .first_rank = node_rank * spec.workers,
          .world_size = node_count * spec.workers,
          .role_first_rank = node_rank * spec.workers,
          .role_size = node_count * spec.workers,
          .node_sizes = std::vector(node_count, spec.workers),
          .master_addr = address,
          .master_port = port,
          .store_address = address,
          .store_port = port,
          .launcher_serves_store = spec.rendezvous.launcher_serves_store};
}

std::vector<std::string> worker_command(const JobSpec& spec, int local_rank) {
  std::vector<std::string> words = spec.program.command;
  if (spec.program.pass_local_rank) words.push_back("--local-rank=" + to_string(local_rank));
  for (const std::string& argument : spec.program.arguments) {
    words.push_back(cli::substitute(argument, {{"local_rank", to_string(local_rank)}}));
  }
  return words;
}

bool keeps_state(const JobSpec& spec, const RankAssignment& assignment) {
  return assignment.max_restarts != 0 || spec.rendezvous.is_elastic || !spec.state_folder.empty();
}

cli::Environment worker_variables(const JobSpec& spec, const RankAssignment& assignment, int local_rank,
                                  const std::string& error_file) {
  namespace names = idist::variables;
  cli::Environment variables{
      {names::rank, to_string(assignment.first_rank + local_rank)},
      {names::world_size, to_string(assignment.world_size)},
      {names::local_rank, to_string(local_rank)},
      {names::local_world_size, to_string(spec.workers)},
      {names::node_rank, to_string(assignment.node_rank)},
      {names::node_count, to_string(assignment.node_count)},
      {names::master_addr, assignment.master_addr},
      {names::master_port, to_string(assignment.master_port)},
      {names::run_id, spec.rendezvous.run_id},
      {names::restart_count, to_string(assignment.restarts)},
      {names::generation, to_string(assignment.generation)},
      {names::keeps_state, keeps_state(spec, assignment) ? "1" : "0"},
      {names::use_agent_store, assignment.launcher_serves_store ? "True" : "False"},
      {names::error_file, error_file},
      {"ROLE_NAME", spec.role},
      {"ROLE_RANK", to_string(assignment.role_first_rank + local_rank)},
      {"ROLE_WORLD_SIZE", to_string(assignment.role_size)},
      {"TORCHELASTIC_MAX_RESTARTS", to_string(assignment.max_restarts)},
      {"TORCHELASTIC_SIGNALS_TO_HANDLE", spec.stop_signals_text},
  };
  const auto unless_inherited = [&](const std::string& name, const std::string& value) {
    if (!spec.environment.contains(name)) variables.emplace(name, value);
  };
  unless_inherited("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
  if (spec.workers > 1) unless_inherited("OMP_NUM_THREADS", "1");
  if (const std::string& chosen = spec.rendezvous.interfaces; !chosen.empty()) {
    variables[names::gloo_interface] = chosen;
    // Without the sign, NCCL takes the names as prefixes, and eth1 would select eth10 too.
    variables["NCCL_SOCKET_IFNAME"] = "=" + chosen;
  } else if (!assignment.interface.empty()) {
    unless_inherited(names::gloo_interface, assignment.interface);
  }
  // TensorPipe would else go by the host name, which often resolves to loopback. It takes one interface.
  const cli::Environment& source = variables.contains(names::gloo_interface) ? variables : spec.environment;
  if (const auto gloo = cli::variable_setting(source, names::gloo_interface)) {
    const std::string first = gloo->value.substr(0, gloo->value.find(','));
    if (!spec.rendezvous.interfaces.empty()) variables["TP_SOCKET_IFNAME"] = first;
    unless_inherited("TP_SOCKET_IFNAME", first);
  }
  if (spec.serves_horovod || spec.offers_horovod) add_horovod(spec, assignment, local_rank, variables);
  if (has_mpi(spec, assignment)) add_mpi(spec, assignment, local_rank, variables);
  if (!spec.visible_devices.empty()) {
    variables["CUDA_VISIBLE_DEVICES"] = spec.visible_devices.at(local_rank);
    if (spec.masks_hip) variables["HIP_VISIBLE_DEVICES"] = spec.visible_devices.at(local_rank);
    variables[names::local_rank] = "0";
  }
  if (spec.tpu) {
    variables.merge(
        tpu_worker_variables(*spec.tpu, assignment.tpu_slice, assignment.node_sizes, local_rank, spec.environment));
  }
  if (const auto job = cli::variable_setting(spec.environment, "SLURM_JOB_ID"))
    variables[names::slurm_job] = job->value;
  return variables;
}

std::string line_prefix(const JobSpec& spec, const RankAssignment& assignment, int local_rank, Stream stream) {
  const OutputSpec& output = spec.output;
  const std::string& plain = stream == Stream::out ? output.plain_out_template : output.plain_err_template;
  return cli::substitute(output.route(local_rank, stream).teed ? output.prefix_template : plain,
                         {{"role_name", spec.role},
                          {"local_rank", to_string(local_rank)},
                          {"rank", to_string(assignment.first_rank + local_rank)},
                          {"hostname", spec.hostname}});
}

SharedVariables shared_variables(const JobSpec& spec) {
  const cli::Environment one = worker_variables(spec, made_up_assignment(spec, 0), 0, "0");
  const cli::Environment other = worker_variables(spec, made_up_assignment(spec, 1), spec.workers - 1, "1");
  SharedVariables shared;
  // The second has every name of the first, since its world is no smaller.
  for (const auto& [name, value] : other) {
    // An import that found PMI_FD would talk MPI on the server's own socket, and PMIx's port is not known yet.
    if (one.contains(name) && one.at(name) == value && !name.starts_with("PMI")) {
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
