#include <fmt/format.h>

#include "launcher/job/plan.hpp"
#include "runtime/contract/variables.hpp"

namespace idistrun::job {
namespace {

[[noreturn]] void reject_crowded_step(const PlanInput& input, const idist::slurm::Step& step) {
  const int nodes = static_cast<int>(step.hosts.size());
  std::vector<std::string> words{"srun", fmt::format("--nodes={}", nodes), fmt::format("--ntasks={}", nodes),
                                 "--ntasks-per-node=1", input.line.launcher};
  if (!input.settings.find("nproc-per-node") && !input.settings.find("num-proc")) {
    words.push_back(fmt::format("--nproc-per-node={}", (step.task_count + nodes - 1) / nodes));
  }
  for (const std::string& option : input.line.options) words.push_back(without_variables_value(option));
  words.push_back(input.line.program.value_or("PROGRAM"));
  words.insert(words.end(), input.line.arguments.begin(), input.line.arguments.end());
  throw UsageError(
      fmt::format("srun started {} launchers on {} node{}, but a node takes one, unless each is a --standalone job; "
                  "run: {}",
                  step.task_count, nodes, nodes == 1 ? "" : "s", shell_line(words)));
}

}  // namespace

bool is_worker(const Environment& environment) { return environment.contains(idist::variables::restart_count); }

std::optional<idist::slurm::Step> slurm_step(const Machine& machine) {
  const auto variables = [&](const char* name) {
    const auto setting = variable_setting(machine.environment, name);
    return setting ? std::optional(setting->value) : std::nullopt;
  };
  try {
    return idist::slurm::read_step(variables, machine.has_terminal);
  } catch (const std::invalid_argument& error) {
    throw UsageError(error.what());
  }
}

void note_idle_nodes(const PlanInput& input, JobSpec& spec) {
  const Settings& settings = input.settings;
  const auto allocated = variable_setting(input.machine.environment, "SLURM_JOB_NUM_NODES");
  if (!allocated || allocated->value == "1" || input.order || settings.is_on("standalone")) return;
  if (is_worker(input.machine.environment) || slurm_step(input.machine)) return;
  if (!settings.find("nnodes")) {
    spec.notices.push_back(fmt::format(
        "this runs on 1 of SLURM's {0} nodes; give --nnodes {0} to use them all, or --nnodes 1", allocated->value));
  } else if (spec.rendezvous.max_nodes > 1 && !settings.find("node-rank")) {
    spec.notices.emplace_back("given an address, this starts no other node; leave it out, or put srun in front");
  }
}

std::optional<Posting> plan_step(const PlanInput& input, RendezvousSpec& spec) {
  const Settings& settings = input.settings;
  const Environment& environment = input.machine.environment;
  const auto step = settings.is_on("standalone") || is_worker(environment) ? std::nullopt : slurm_step(input.machine);
  if (!step || step->task_count == 1) return std::nullopt;

  const auto stated = settings.find("nnodes");
  const bool crowded = step->task_count > std::ssize(step->hosts);
  // Scripts for torchrun may call each task a node.
  if (crowded && spec.max_nodes < step->task_count) reject_crowded_step(input, *step);
  if (!stated && input.persona != Persona::torchrun) spec.min_nodes = spec.max_nodes = step->task_count;
  if (spec.max_nodes == 1) return std::nullopt;
  if (step->task_count >= spec.min_nodes && (step->task_count <= spec.max_nodes || spec.is_elastic)) {
    const int place = crowded ? step->task : step->node;
    return Posting{step->name, place, {step->hosts.front()}, place == 0};
  }
  // A job may be made of several steps, if the user says where they meet.
  if (!settings.find("master-addr") && !settings.find("rdzv-endpoint") && !environment.contains("MASTER_ADDR")) {
    stated->reject(fmt::format("srun started {} launchers; leave it out, or give srun --nodes {}", step->task_count,
                               spec.max_nodes));
  }
  return std::nullopt;
}

}  // namespace idistrun::job
