// What a remote launcher asks of srun, so that one task on each node gets all that SLURM's job has there.
#include <algorithm>
#include <array>

#include "launcher/config/env_file.hpp"
#include "launcher/plan/plan.hpp"

namespace idistrun::plan {
namespace {

// srun would read these as requests for the step. Scripts need them too, for example to size their data loaders.
constexpr std::array job_requests{"SLURM_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU",    "SLURM_GPUS",
                                  "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GRES",
                                  "SLURM_MEM_PER_CPU",   "SLURM_MEM_PER_GPU",     "SLURM_MEM_PER_NODE"};

constexpr std::array signs_of_gpus{"SLURM_GPUS",          "SLURM_GPUS_ON_NODE",    "SLURM_GPUS_PER_NODE",
                                   "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET", "SLURM_NTASKS_PER_GPU"};

bool is_gpu(std::string_view resource) { return resource.substr(0, resource.find_first_of(":(=")) == "gpu"; }

// The fields of the job's record, as NAME=VALUE. None if scontrol does not answer.
std::vector<std::string> job_record(const job::Machine& machine) {
  const auto scontrol = locate("scontrol", machine);
  if (!scontrol) return {};
  const std::string& id = machine.environment.at("SLURM_JOB_ID");
  // The number of an array's last job stands for them all.
  for (const std::string& line :
       cli::split(machine.output_of({*scontrol, "--details", "--oneliner", "show", "job", id}), '\n')) {
    if (line.starts_with("JobId=" + id + " ")) return cli::split(line, ' ');
  }
  return {};
}

// The items of all fields with this name. SLURM puts "gres:" or "gres/" before some, depending on its version.
std::vector<std::string> resources_in(const std::vector<std::string>& record, std::string_view name) {
  std::vector<std::string> resources;
  for (const std::string& field : record) {
    if (!field.starts_with(name)) continue;
    for (const std::string& item : cli::split(field.substr(name.size()), ',')) {
      resources.push_back(item.starts_with("gres:") || item.starts_with("gres/") ? item.substr(5) : item);
    }
  }
  return resources;
}

// No variable shows the GPUs of salloc's --gres or --exclusive, and some may be left from the job that submitted this.
void plan_resources(const job::Machine& machine, job::RemoteSpec& spec) {
  const std::vector<std::string> record = job_record(machine);
  if (record.empty()) {
    const auto variable = cli::variables_of(machine.environment);
    spec.has_gpus = std::ranges::any_of(signs_of_gpus, [&](const char* name) { return variable(name).has_value(); }) ||
                    std::ranges::any_of(resources_in({variable("SLURM_TRES_PER_TASK").value_or("")}, ""), is_gpu);
    return;
  }
  spec.has_gpus = std::ranges::any_of(resources_in(record, "GRES="), is_gpu);
  spec.other_resources = resources_in(record, "TresPerNode=");
  std::erase_if(spec.other_resources, is_gpu);
}

}  // namespace

void plan_srun(const job::Machine& machine, job::RemoteSpec& spec) {
  spec.ssh_or_srun = locate("srun", machine).value_or("");
  if (spec.ssh_or_srun.empty())
    throw cli::UsageError("srun is not on PATH, and is needed to start on SLURM's other nodes");
  spec.is_inside_step = machine.environment.contains("SLURM_STEP_NODELIST") &&
                        !idist::slurm::is_step_inherited(cli::variables_of(machine.environment), machine.lineage);
  plan_resources(machine, spec);
  // The tasks start in a shell, which may drop such as bash's exported functions.
  for (const auto& entry : machine.environment) {
    if (!config::is_variable_name(entry.first)) spec.request.environment.insert(entry);
  }
  for (const char* name : job_requests) spec.request.environment.insert(spec.environment.extract(name));
}

}  // namespace idistrun::plan
