// What a worker is started with, and how much of that all workers share.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "launcher/job/spec.hpp"

namespace idistrun::job {

inline constexpr int pmi_descriptor = 3;

// What the rendezvous settled for this node, for one generation.
struct RankAssignment {
  int generation = 0;
  int restarts = 0;
  int max_restarts = 0;
  int node_rank = 0;
  int node_count = 1;
  int first_rank = 0;
  int world_size = 1;
  int role_first_rank = 0;
  int role_size = 1;
  std::vector<int> node_sizes{1};  // the workers of each node
  std::string master_addr;
  int master_port = 0;
  std::string store_address;  // a literal. With this port it leads to the launcher's store, also if rank 0 serves one
  int store_port = 0;
  bool launcher_serves_store = true;
  int pmi_port = 0;
  int pmix_port = 0;
  std::string interface;  // the one that reaches the other nodes; empty if unknown
  int jax_port = 0;       // kept free on rank 0's machine
  TpuSlice tpu_slice;
};

// As it would be if every node were like this one, and the store at `address` and `port`.
RankAssignment even_assignment(const JobSpec& spec, int node_rank, int node_count, const std::string& address,
                               int port);

std::vector<std::string> worker_command(const JobSpec& spec, int local_rank);

// Whether anything could ever read a commit.
bool keeps_state(const JobSpec& spec, const RankAssignment& assignment);

// What is set on top of spec.environment.
cli::Environment worker_variables(const JobSpec& spec, const RankAssignment& assignment, int local_rank,
                                  const std::string& error_file);

std::string line_prefix(const JobSpec& spec, const RankAssignment& assignment, int local_rank, Stream stream);

// What a fork server is started with, before any generation has been settled.
struct SharedVariables {
  cli::Environment common;        // what every worker of every generation gets, on top of spec.environment
  std::set<std::string> varying;  // the names of the rest
};

SharedVariables shared_variables(const JobSpec& spec);

bool arguments_vary(const JobSpec& spec);

// The one line for a node that does without its fork server.
std::string preload_refusal(const std::string& reason);

}  // namespace idistrun::job
