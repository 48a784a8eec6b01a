// From what the user gave to a JobSpec. Every function here throws UsageError, and none has an effect.
#pragma once

#include <utility>
#include <variant>

#include "launcher/job/machine.hpp"
#include "launcher/job/remote_spec.hpp"
#include "runtime/base/slurm.hpp"

namespace idistrun::plan {

// The command line wins over PET_* variables, and those over the config file.
std::variant<job::JobSpec, job::RemoteSpec> plan_launch(cli::CommandLine line, job::Machine machine);

// For a launcher that a remote launcher has started.
job::JobSpec plan_job(const job::LaunchRequest& request, job::Machine machine);

// What --dry-run prints: this node's workers, as they would start if every node were like it.
std::string describe_job(const job::JobSpec& spec);

// The same for every node, as far as the remote launcher knows them.
std::string describe_job(const job::RemoteSpec& spec);

// The tool whose defaults apply, by the name of the link that started us.
enum class Persona { idistrun, torchrun, horovodrun };

struct PlanInput {
  const cli::CommandLine& line;
  const job::Machine& machine;
  cli::Settings settings;
  Persona persona;
  const job::LaunchRequest* request = nullptr;

  std::optional<cli::Setting> variable(const std::string& name) const {
    return cli::variable_setting(machine.environment, name);
  }

  // Whether a remote launcher has chosen this node's rank and peers, as it does over ssh.
  bool has_preset() const { return request && request->preset; }

  // The option if it is given, and else the variable.
  std::optional<cli::Setting> find(std::string_view option, const std::string& variable_name) const;

  // The content of the file that `path` names.
  std::string read(const cli::Setting& path, std::size_t limit) const;
};

// The steps of those two functions.
std::optional<job::RemoteSpec> plan_remote(const PlanInput& input);
job::RendezvousSpec plan_rendezvous(const PlanInput& input, std::vector<std::string>& notices);
job::ProgramSpec plan_program(const PlanInput& input);
job::OutputSpec plan_output(const PlanInput& input, int workers);
void plan_services(const PlanInput& input, job::JobSpec& spec);
void plan_torchrun(const PlanInput& input, job::JobSpec& spec);
void plan_tpu(const PlanInput& input, job::JobSpec& spec);
void plan_policy(const cli::Settings& settings, job::JobSpec& spec);
void plan_health_port(const PlanInput& input, job::JobSpec& spec);
void plan_srun(const job::Machine& machine, job::RemoteSpec& spec);
void plan_preload(const PlanInput& input, job::JobSpec& spec);

// Whether the options name etcd or a shared file. A job of one node gets no registry all the same.
bool plan_registry(const PlanInput& input, job::RendezvousSpec& spec, std::vector<std::string>& notices);
bool is_etcd_key(std::string_view key);

// The first that is given of the options by which horovodrun makes a job elastic.
std::optional<cli::Setting> elastic_option(const cli::Settings& settings);
void plan_elastic(const cli::Settings& settings, job::RendezvousSpec& spec);
void plan_worker_bounds(const cli::Settings& settings, job::RendezvousSpec& spec);
void plan_cooldown(const cli::Settings& settings, job::RemoteSpec& spec);

// Refuses options that ask for too many workers, whatever the hosts are.
void check_stated_size(const cli::Settings& settings);

// Drops the hosts that get no workers.
void assign_slots(const cli::Settings& settings, std::vector<config::Host>& hosts);

// In an elastic job every host keeps its slots, and those that are not needed wait as spares.
void assign_elastic_slots(cli::Settings settings, std::vector<config::Host>& hosts);

// This node's rank, if the tasks of the srun step that it is in are the job's nodes. May set their number in `spec`.
std::optional<job::PresetRank> plan_step(const PlanInput& input, job::RendezvousSpec& spec);
void note_idle_nodes(const PlanInput& input, job::JobSpec& spec);
std::optional<idist::slurm::Step> slurm_step(const job::Machine& machine);

// Whether a launcher started us. What SLURM's variables describe is then that launcher's, and not ours.
bool is_worker(const cli::Environment& environment);

// In a SLURM job that a worker has submitted, removes what would tie us to that worker's job.
void forget_submitting_worker(cli::Environment& environment);

// Such a job has one node, since no other could know a port that the kernel chooses.
bool meets_on_free_port(const cli::Settings& settings);

// Makes such a job one of one node. --standalone also overrules every option that says where nodes meet.
void drop_what_torchrun_ignores(cli::Settings& settings);

// What --env-file and then -x add.
cli::Environment added_variables(const PlanInput& input);

// The options for a message. The value in --env=NAME=VALUE is left out, since it may be a secret.
std::vector<std::string> printable_options(const cli::CommandLine& line);

// Without the byte order mark or line end that an editor may have added on one node and not on another.
std::string secret_in(std::string_view content);

std::pair<int, int> node_bounds(const cli::Setting& nnodes);

// Searches PATH as a shell would: the first that can run, else the first that is there at all.
std::optional<std::string> locate(const std::string& name, const job::Machine& machine);

// For ssh only.
job::LaunchRequest request_for(const job::RemoteSpec& spec, const config::Host& host, job::PresetRank preset);

}  // namespace idistrun::plan
