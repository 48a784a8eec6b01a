// Running inside a SLURM job: whether the tasks of an srun step are the nodes, and notices about unused nodes.
#include <fmt/format.h>

#include "launcher/plan/plan.hpp"
#include "runtime/base/variables.hpp"

namespace idistrun::plan {
namespace {

[[noreturn]] void reject_crowded_step(const PlanInput& input, const idist::slurm::Step& step) {
  const int nodes = static_cast<int>(step.hosts.size());
  std::vector<std::string> words{"srun", fmt::format("--nodes={}", nodes), fmt::format("--ntasks={}", nodes),
                                 "--ntasks-per-node=1"};
  // The one task must get the GPUs of all that it replaces.
  if (const auto gpus = input.variable("SLURM_GPUS_ON_NODE")) {
    words.insert(words.end(), {"--gpus-per-node=" + gpus->value, "--gpu-bind=none"});
  }
  words.push_back(input.line.launcher);
  if (!input.settings.find("nproc-per-node") && !input.settings.find("num-proc")) {
    words.push_back(fmt::format("--nproc-per-node={}", (step.task_count + nodes - 1) / nodes));
  }
  for (const std::string& option : printable_options(input.line)) words.push_back(option);
  words.push_back(input.line.program.value_or("PROGRAM"));
  if (!input.line.arguments.empty()) words.emplace_back("...");
  throw cli::UsageError(
      fmt::format("srun started {} launchers on {} node{}, but a node takes one, unless each is a --standalone job; "
                  "run: {}",
                  step.task_count, nodes, nodes == 1 ? "" : "s", cli::shell_line(words)));
}

}  // namespace

bool is_worker(const cli::Environment& environment) { return environment.contains(idist::variables::restart_count); }

void forget_submitting_worker(cli::Environment& environment) {
  namespace names = idist::variables;
  const auto variables = cli::variables_of(environment);
  const auto theirs = variables(names::slurm_job), ours = variables("SLURM_JOB_ID");
  if (!theirs || !ours || theirs == ours) return;
  // A job of one node chooses loopback.
  for (const char* name : {names::gloo_interface, "TP_SOCKET_IFNAME"}) {
    if (variables(name) == "lo") environment.erase(name);
  }
  for (const char* name :
       {names::slurm_job, names::restart_count, names::master_addr, names::master_port, names::error_file}) {
    environment.erase(name);
  }
}

std::optional<idist::slurm::Step> slurm_step(const job::Machine& machine) {
  try {
    return idist::slurm::read_step(cli::variables_of(machine.environment), machine.lineage);
  } catch (const std::invalid_argument& error) {
    throw cli::UsageError(error.what());
  }
}

void note_idle_nodes(const PlanInput& input, job::JobSpec& spec) {
  const cli::Settings& settings = input.settings;
  const auto allocated = input.variable("SLURM_JOB_NUM_NODES");
  if (!allocated || allocated->value == "1" || input.request || settings.is_on("standalone")) return;
  if (is_worker(input.machine.environment) || slurm_step(input.machine)) return;
  if (!settings.find("nnodes")) {
    spec.notices.push_back(fmt::format(
        "this runs on 1 of SLURM's {0} nodes; give --nnodes {0} to use them all, or --nnodes 1", allocated->value));
  } else if (spec.rendezvous.max_nodes > 1 && !settings.find("node-rank")) {
    spec.notices.emplace_back("given an address, this starts no other node; leave it out, or put srun in front");
  }
}

std::optional<job::PresetRank> plan_step(const PlanInput& input, job::RendezvousSpec& spec) {
  const cli::Settings& settings = input.settings;
  const cli::Environment& environment = input.machine.environment;
  const auto step = meets_on_free_port(settings) || is_worker(environment) ? std::nullopt : slurm_step(input.machine);
  if (!step || step->task_count == 1) return std::nullopt;

  const auto stated = settings.find("nnodes");
  const bool crowded = step->task_count > std::ssize(step->hosts);
  // Scripts for torchrun may give each task a job and a port of its own, or call each task a node.
  const bool is_one_node = spec.max_nodes == 1 && (stated || input.persona == Persona::torchrun);
  if (is_one_node && (settings.find("master-port") || settings.find("rdzv-endpoint"))) return std::nullopt;
  if (crowded && spec.max_nodes < step->task_count) reject_crowded_step(input, *step);
  if (!stated && input.persona != Persona::torchrun) spec.min_nodes = spec.max_nodes = step->task_count;
  if (spec.max_nodes == 1) return std::nullopt;
  if (step->task_count >= spec.min_nodes && (step->task_count <= spec.max_nodes || spec.is_elastic)) {
    const int rank = crowded ? step->task : step->node;
    return job::PresetRank{step->name, rank, {step->hosts.front()}, rank == 0};
  }
  // A job may be made of several steps, if the user says where they meet.
  if (!settings.find("master-addr") && !settings.find("rdzv-endpoint") && !environment.contains("MASTER_ADDR")) {
    stated->reject(fmt::format("srun started {} launchers; leave it out, or give srun --nodes {}", step->task_count,
                               spec.max_nodes));
  }
  return std::nullopt;
}

}  // namespace idistrun::plan
