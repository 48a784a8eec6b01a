// The environment variables through which a launcher tells a worker its place in the job.
// All but IDIST_* are torchrun's, so either side works with PyTorch's counterpart of the other.
#pragma once

namespace idist::variables {

inline constexpr const char* rank = "RANK";
inline constexpr const char* world_size = "WORLD_SIZE";
inline constexpr const char* local_rank = "LOCAL_RANK";
inline constexpr const char* local_world_size = "LOCAL_WORLD_SIZE";
inline constexpr const char* node_rank = "GROUP_RANK";
inline constexpr const char* node_count = "GROUP_WORLD_SIZE";
inline constexpr const char* master_addr = "MASTER_ADDR";
inline constexpr const char* master_port = "MASTER_PORT";
inline constexpr const char* run_id = "TORCHELASTIC_RUN_ID";
inline constexpr const char* restart_count = "TORCHELASTIC_RESTART_COUNT";
inline constexpr const char* generation = "IDIST_GENERATION";
inline constexpr const char* keeps_state = "IDIST_KEEPS_STATE";
inline constexpr const char* gloo_interface = "GLOO_SOCKET_IFNAME";

// Under SLURM, the job that these variables were set in. sbatch passes them on to a job that a worker submits.
inline constexpr const char* slurm_job = "IDIST_SLURM_JOB_ID";

// "True" when the launcher serves the store at MASTER_ADDR:MASTER_PORT; otherwise rank 0 does.
inline constexpr const char* use_agent_store = "TORCHELASTIC_USE_AGENT_STORE";

// Where a failing worker may record its exception; empty when the launcher keeps no files. The JSON is
//   {"message": {"message": TEXT, "extraInfo": {"py_callstack": TEXT, "timestamp": "EPOCH_SECONDS"}}}
// An optional top-level "idist": {"version": 1, "communication": true} marks an error that a peer's death caused.
inline constexpr const char* error_file = "TORCHELASTIC_ERROR_FILE";

// From idistrun.launch() to the launcher that it starts: the descriptor of a socket between them.
inline constexpr const char* caller = "IDIST_CALLER_FD";

}  // namespace idist::variables
