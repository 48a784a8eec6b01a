// From what the user gave to a JobSpec. Every function here throws UsageError, and none has an effect.
#pragma once

#include "launcher/job/command_line.hpp"
#include "launcher/job/machine.hpp"
#include "launcher/job/spec.hpp"

namespace idistrun::job {

// The command line wins over PET_* variables, and those over the config file.
JobSpec plan_job(const CommandLine& line, const Machine& machine);

// The tool whose defaults apply, by the name of the link that started us.
enum class Persona { idistrun, torchrun, horovodrun };

struct PlanInput {
  const CommandLine& line;
  const Machine& machine;
  Settings settings;
  Persona persona;

  // The content of the file that `path` names.
  std::string read(const Setting& path, std::size_t limit) const;
};

// The parts of plan_job.
RendezvousSpec plan_rendezvous(const PlanInput& input, std::vector<std::string>& notices);
ProgramSpec plan_program(const PlanInput& input);
OutputSpec plan_output(const PlanInput& input, int workers);

}  // namespace idistrun::job
