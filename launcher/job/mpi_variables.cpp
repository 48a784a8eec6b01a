#include "launcher/job/mpi_variables.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <boost/crc.hpp>

namespace idistrun::job {

using std::to_string;

namespace {

void add_pmi(const JobSpec& spec, const RankAssignment& assignment, int local_rank, cli::Environment& variables) {
  const std::string rank = to_string(assignment.first_rank + local_rank);
  if (spec.serves_pmi) {
    variables.insert({{"PMI_FD", to_string(pmi_descriptor)},
                      {"PMI_RANK", rank},
                      {"PMI_SIZE", to_string(assignment.world_size)},
                      {"MPI_LOCALRANKID", to_string(local_rank)},
                      {"MPI_LOCALNRANKS", to_string(spec.workers)}});
  } else if (has_pmi_port(spec, assignment)) {
    // Frameworks take each of those for a sign of mpiexec, but neither of these.
    variables.insert({{"PMI_PORT", "127.0.0.1:" + to_string(assignment.pmi_port)}, {"PMI_ID", rank}});
  }
  // Else MPICH 5 refuses to choose between this and PMIx.
  variables.emplace("MPIR_CVAR_PMI_VERSION", "1");
}

// Only what holds for every release of libpmix, since we do not know the worker's yet.
void add_pmix(const JobSpec& spec, const RankAssignment& assignment, int local_rank, cli::Environment& variables) {
  const std::string address =
      fmt::format("idistrun.{};tcp4://127.0.0.1:{}", assignment.node_rank, assignment.pmix_port);
  variables.insert({{"PMIX_NAMESPACE", pmix_namespace(spec, assignment)},
                    {"PMIX_RANK", to_string(assignment.first_rank + local_rank)},
                    {"PMIX_SERVER_URI3", address},
                    {"PMIX_SERVER_URI41", address},
                    {"PMIX_SECURITY_MODE", "native"},
                    {"PMIX_GDS_MODULE", "hash"}});
}

void add_open_mpi(const JobSpec& spec, const RankAssignment& assignment, int local_rank, cli::Environment& variables) {
  // With these components, Open MPI 4 would take itself for a job of one, or turn to the scheduler.
  variables.insert({{"OMPI_MCA_schizo", "^orte,slurm,flux,alps,jsm"}, {"OMPI_MCA_pmix", "^s1,s2,cray,flux,isolated"}});
  // Its files' names would be the same in two jobs, and a rank that is killed leaves them behind.
  for (const char* component : {"btl_vader", "osc_sm", "osc_rdma", "osc_ucx"}) {
    variables.emplace(fmt::format("OMPI_MCA_{}_backing_directory", component), spec.open_mpi.folder);
  }
  const auto is_inherited = [&](const char* name) { return spec.environment.contains(name); };
  if (spec.open_mpi.is_oversubscribed && !is_inherited("OMPI_MCA_mpi_yield_when_idle")) {
    variables.emplace("OMPI_MCA_mpi_yield_when_idle", "1");
  }
  // It refuses to have both.
  if (!spec.rendezvous.interfaces.empty() && !is_inherited("OMPI_MCA_btl_tcp_if_exclude")) {
    variables.emplace("OMPI_MCA_btl_tcp_if_include", spec.rendezvous.interfaces);
  }
  if (!spec.open_mpi.is_linked) return;
  variables.insert({{"OMPI_COMM_WORLD_RANK", to_string(assignment.first_rank + local_rank)},
                    {"OMPI_COMM_WORLD_SIZE", to_string(assignment.world_size)},
                    {"OMPI_COMM_WORLD_LOCAL_RANK", to_string(local_rank)},
                    {"OMPI_COMM_WORLD_LOCAL_SIZE", to_string(spec.workers)},
                    {"OMPI_COMM_WORLD_NODE_RANK", to_string(local_rank)}});
}

}  // namespace

// Some fabrics keep jobs apart by a key that Open MPI makes of this.
std::string pmix_namespace(const JobSpec& spec, const RankAssignment& assignment) {
  boost::crc_32_type job;
  job.process_bytes(spec.rendezvous.stated_run_id.data(), spec.rendezvous.stated_run_id.size());
  return fmt::format("idistrun-{:08x}-{}", job.checksum(), assignment.generation);
}

void add_mpi(const JobSpec& spec, const RankAssignment& assignment, int local_rank, cli::Environment& variables) {
  add_pmi(spec, assignment, local_rank, variables);
  add_pmix(spec, assignment, local_rank, variables);
  add_open_mpi(spec, assignment, local_rank, variables);
}

void leave_pmix_job(cli::Environment& variables) {
  if (!variables.contains("PMIX_NAMESPACE")) return;
  constexpr std::array starts{"PMIX_NAMESPACE", "PMIX_RANK",    "PMIX_ID",      "PMIX_SERVER_",   "PMIX_SYSTEM_",
                              "PMIX_SECURITY_", "PMIX_GDS_",    "PMIX_BFROP_",  "PMIX_DSTORE_",   "PMIX_PTL_",
                              "PMIX_HOSTNAME",  "PMIX_VERSION", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_APP_CTX_"};
  std::erase_if(variables, [&](const auto& variable) {
    return std::ranges::any_of(starts, [&](const char* start) { return variable.first.starts_with(start); });
  });
}

}  // namespace idistrun::job
