// From what the user gave to a JobSpec. Every function here throws UsageError, and none has an effect.
#pragma once

#include <utility>
#include <variant>

#include "launcher/job/front_spec.hpp"
#include "launcher/job/machine.hpp"
#include "runtime/contract/slurm.hpp"

namespace idistrun::job {

// The command line wins over PET_* variables, and those over the config file.
std::variant<JobSpec, FrontSpec> plan_launch(CommandLine line, Machine machine);

// For a launcher that a front has started.
JobSpec plan_job(const Order& order, Machine machine);

// The tool whose defaults apply, by the name of the link that started us.
enum class Persona { idistrun, torchrun, horovodrun };

struct PlanInput {
  const CommandLine& line;
  const Machine& machine;
  Settings settings;
  Persona persona;
  const Order* order = nullptr;

  // The content of the file that `path` names.
  std::string read(const Setting& path, std::size_t limit) const;
};

// The parts of those two.
std::optional<FrontSpec> plan_front(const PlanInput& input);
RendezvousSpec plan_rendezvous(const PlanInput& input, std::vector<std::string>& notices);
ProgramSpec plan_program(const PlanInput& input);
OutputSpec plan_output(const PlanInput& input, int workers);
void plan_services(const PlanInput& input, JobSpec& spec);
void plan_torchrun(const PlanInput& input, JobSpec& spec);
void plan_srun(const Machine& machine, FrontSpec& spec);
void plan_preload(const PlanInput& input, JobSpec& spec);

// Whether the options name etcd or a shared file. A job of one node gets no registry all the same.
bool plan_registry(const PlanInput& input, RendezvousSpec& spec, std::vector<std::string>& notices);
bool is_etcd_key(std::string_view key);
std::string describe_registry(const RegistrySpec& spec);

// The first that is given of the options by which horovodrun makes a job elastic.
std::optional<Setting> elastic_option(const Settings& settings);
void plan_elastic(const PlanInput& input, RendezvousSpec& spec);
void plan_worker_bounds(const Settings& settings, RendezvousSpec& spec);
std::optional<Duration> elastic_timeout(const PlanInput& input);
void plan_cooldown(const Settings& settings, FrontSpec& spec);

// This node's place, if the tasks of the srun step that it is in are the job's nodes. May set their number in `spec`.
std::optional<Posting> plan_step(const PlanInput& input, RendezvousSpec& spec);
void note_idle_nodes(const PlanInput& input, JobSpec& spec);
std::optional<idist::slurm::Step> slurm_step(const Machine& machine);

// Whether a launcher started us. What SLURM's variables describe is then that launcher's, and not ours.
bool is_worker(const Environment& environment);

// In a SLURM job that a worker has submitted, removes what would tie us to that worker's job.
void forget_submitting_worker(Environment& environment);

// No other node can know a port that the kernel chooses.
bool meets_on_free_port(const Settings& settings);

// Such a job has one node, and --standalone overrules all that says where nodes meet.
void drop_what_torchrun_ignores(Settings& settings);

// What --env-file and then -x add.
Environment added_variables(const PlanInput& input);

// For showing an option, since the value in --env=NAME=VALUE may be a secret.
std::string without_variables_value(const std::string& option);

// Editors add a byte order mark or a line end on one node and not on another.
std::string secret_in(std::string_view content);

std::pair<int, int> node_bounds(const Setting& nnodes);

// As a shell would: the first that can run, else the first that is there at all.
std::optional<std::string> locate(const std::string& name, const Machine& machine);

}  // namespace idistrun::job
