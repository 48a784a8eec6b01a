// The launcher that stands for a whole job: it starts one on each node through ssh or srun, passes them its signals
// and input, and shows their output and one verdict. It takes no part in their rendezvous.
#pragma once

#include <string>

#include "launcher/job/remote_spec.hpp"
#include "launcher/process/guardian.hpp"

namespace idistrun::remote {

// Exits with the job's code, and never unwinds, for the same reason as run_agent.
[[noreturn]] void run_remote_launcher(const job::RemoteSpec& spec, const std::string& version,
                                      process::AgentPipes pipes);

// The commands that it would run, for --dry-run.
std::string describe_commands(const job::RemoteSpec& spec);

}  // namespace idistrun::remote
