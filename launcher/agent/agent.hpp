// The process that does a node's work: it wires membership to the network, the workers and the user's signals.
#pragma once

#include "launcher/job/spec.hpp"
#include "launcher/process/guardian.hpp"

namespace idistrun::agent {

// Runs the job and exits with its code. It never unwinds: a writer may be stuck in a write, or a resolver in a
// look-up, so everything lives until the process ends. `events` is an open descriptor, or -1.
[[noreturn]] void run_agent(const job::JobSpec& spec, process::AgentPipes pipes, int events);

}  // namespace idistrun::agent
