#include "launcher/inspect/status_answer.hpp"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "launcher/diagnosis/stacks.hpp"
#include "launcher/diagnosis/status.hpp"

namespace idistrun::inspect {

nlohmann::json describe_job(const job::JobSpec& spec, const job::RankAssignment& assignment,
                            std::chrono::steady_clock::time_point began) {
  const auto slurm_job = cli::variable_setting(spec.environment, "SLURM_JOB_ID");
  return {{"program", spec.program.name},
          {"run_id", spec.rendezvous.run_id},
          {"pid", getppid()},
          {"slurm_job", slurm_job ? nlohmann::json(slurm_job->value) : nlohmann::json()},
          {"nodes", assignment.node_count},
          {"world_size", assignment.world_size},
          {"generation", assignment.generation},
          {"restarts", assignment.restarts},
          {"seconds", (std::chrono::steady_clock::now() - began) / std::chrono::seconds(1)}};
}

nlohmann::json summarize(const diagnosis::Snapshot& job, bool stacks) {
  const std::string text = job.empty() ? "" : stacks ? "\n" + diagnosis::stacks_text(job) : diagnosis::status_text(job);
  return {{"text", text},
          {"fields", stacks ? nlohmann::json{{"stacks", diagnosis::stacks_json(job)}} : diagnosis::status_json(job)}};
}

}  // namespace idistrun::inspect
