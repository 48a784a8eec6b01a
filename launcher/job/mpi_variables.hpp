// The variables by which MPICH and Open MPI find the agent's services.
#pragma once

#include <string>

#include "launcher/job/worker.hpp"

namespace idistrun::job {

inline bool has_pmi_port(const JobSpec& spec, const RankAssignment& assignment) {
  return spec.offers_pmi && assignment.world_size > 1;
}

inline bool has_mpi(const JobSpec& spec, const RankAssignment& assignment) {
  // Left to itself, even a single Open MPI process leaves files behind.
  const bool needs_pmix = spec.open_mpi.is_linked && assignment.launcher_serves_store;
  return spec.serves_pmi || has_pmi_port(spec, assignment) || needs_pmix;
}

// All nodes arrive at the same one without a word between them.
std::string pmix_namespace(const JobSpec& spec, const RankAssignment& assignment);

void add_mpi(const JobSpec& spec, const RankAssignment& assignment, int local_rank, cli::Environment& variables);

// Removes what makes a process a rank of some PMIx server's job, if it is one. Its settings stay.
void leave_pmix_job(cli::Environment& variables);

}  // namespace idistrun::job
