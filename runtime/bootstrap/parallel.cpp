// spawn() and Parallel: running a function in a context, here or in workers that idistrun starts.
#include <cstdlib>
#include <idist/error.hpp>
#include <idist/parallel.hpp>
#include <iostream>

#include "runtime/base/variables.hpp"
#include "runtime/bootstrap/job.hpp"
#include "runtime/bootstrap/spawning.hpp"
#include "runtime/supervision/failure.hpp"

namespace idist {
namespace detail {
namespace {

constexpr const char* call_variable = "IDIST_SPAWN";
constexpr const char* interface_variable = "IDIST_SPAWN_INTERFACE";

// The call of spawn that this process serves, from 1; 0 if it is no worker or has reached that call.
// Programs that the worker starts must not inherit it.
long& awaited_call() {
  static long number = [] {
    const std::string text = environment_variable(call_variable).value_or("0");
    ::unsetenv(call_variable);
    return std::strtol(text.c_str(), nullptr, 10);
  }();
  return number;
}

void run_in_new_context(std::string_view backend, const InitOptions& options, const std::function<void(int)>& fn) {
  try {
    initialize(backend, options);
    fn(get_local_rank());
    finalize();
  } catch (...) {
    // In this order, so that the cause is on record before any other rank can fail because of it.
    record_failure(std::current_exception());
    abandon_job();
    throw;
  }
}

// Nodes that meet in a file have a launcher each, which knows nothing of the others.
void place_among_nodes(int nproc_per_node, const SpawnOptions& options) {
  const int local_rank = read_placement(environment_variable, {}, {}).rank;
  const int node_rank = options.node_rank.value_or(0);
  const auto set = [](const char* name, int value) { ::setenv(name, std::to_string(value).c_str(), 1); };
  set(variables::rank, node_rank * nproc_per_node + local_rank);
  set(variables::world_size, options.nnodes * nproc_per_node);
  set(variables::node_rank, node_rank);
  set(variables::node_count, options.nnodes);
  if (const auto interface = environment_variable(interface_variable)) {
    ::setenv(variables::gloo_interface, interface->c_str(), 1);
  } else {
    ::unsetenv(variables::gloo_interface);
  }
}

[[noreturn]] void serve(std::string_view backend, const std::function<void(int)>& fn, int nproc_per_node,
                        const SpawnOptions& options) {
  try {
    const bool meets_in_file = options.init_method.starts_with("file://");
    if (meets_in_file) place_among_nodes(nproc_per_node, options);
    run_in_new_context(backend,
                       {.init_method = meets_in_file ? options.init_method : "env://", .timeout = options.timeout}, fn);
  } catch (...) {
    std::cerr << describe_exception(std::current_exception()) + "\n";
    std::exit(1);
  }
  std::exit(0);
}

std::vector<std::string> launcher_options(int nproc_per_node, SpawnOptions options) {
  if (nproc_per_node < 1) throw Error(c10::str("nproc_per_node is ", nproc_per_node, ", but must be 1 or more"));
  if (options.nnodes < 1) throw Error(c10::str("nnodes is ", options.nnodes, ", but must be 1 or more"));
  if (options.node_rank && (*options.node_rank < 0 || *options.node_rank >= options.nnodes)) {
    throw Error(c10::str("node_rank is ", *options.node_rank, ", but must be from 0 to ", options.nnodes - 1));
  }
  std::vector<std::string> words = {"--nproc-per-node=" + std::to_string(nproc_per_node)};
  if (!options.hosts.empty()) {
    if (options.nnodes != 1 || options.node_rank || options.init_method != "env://") {
      throw Error("spawn starts all of its hosts from here; leave nnodes, node_rank and init_method out");
    }
    words.push_back("--hosts=" + c10::Join(",", options.hosts));
  }
  if (const auto method = parse_init_method(options.init_method)) {
    if (options.master_addr || options.master_port)
      throw Error("give init_method, or master_addr and master_port, not both");
    const auto* address = std::get_if<via::AtAddress>(&*method);
    if (!address && options.nnodes > 1 && !options.node_rank)
      throw Error("nodes that meet in a file need a node_rank each");
    // Each node is then a job of its own to the launcher, in an srun step too.
    if (!address) return {words.front(), "--standalone"};
    options.master_addr = address->endpoint.host;
    options.master_port = address->endpoint.port;
  }
  if (options.hosts.empty()) words.push_back("--nnodes=" + std::to_string(options.nnodes));
  if (options.node_rank) words.push_back("--node-rank=" + std::to_string(*options.node_rank));
  if (options.master_addr) words.push_back("--master-addr=" + *options.master_addr);
  if (options.master_port) words.push_back("--master-port=" + std::to_string(*options.master_port));
  return words;
}

}  // namespace

bool is_before_its_spawn() { return awaited_call() > 0; }

}  // namespace detail

using namespace detail;

void spawn(std::string_view backend, const std::function<void(int)>& fn, int nproc_per_node,
           const SpawnOptions& options) {
  static long calls = 0;
  ++calls;
  if (is_initialized()) throw Error("spawn was called while a context exists; call finalize() first");
  const std::vector<std::string> words = launcher_options(nproc_per_node, options);
  if (!Backends(backend, nproc_per_node * options.nnodes).can_spawn()) {
    throw Error("spawn cannot start MPI ranks; start the program with mpiexec, and leave nproc_per_node out");
  }
  if (calls < awaited_call()) return;
  if (std::exchange(awaited_call(), 0) == calls) serve(backend, fn, nproc_per_node, options);

  if (environment_variable(variables::run_id)) {
    throw Error(
        "a launcher has started this process as a worker (TORCHELASTIC_RUN_ID is set), so it must not start "
        "workers of its own; leave nproc_per_node out");
  }
  const std::string interface = environment_variable(variables::gloo_interface).value_or("");
  relaunch(words, {c10::str(call_variable, "=", calls), c10::str(interface_variable, "=", interface)});
}

void Parallel::run_erased(const std::function<void(int)>& fn) const {
  const ParallelOptions& given = options_;
  if (given.nproc_per_node) {
    return spawn(given.backend, fn, *given.nproc_per_node,
                 {given.nnodes.value_or(1), given.node_rank, given.master_addr, given.master_port, given.init_method,
                  given.timeout, given.hosts});
  }
  if (!given.hosts.empty() || given.nnodes || given.node_rank || given.master_addr || given.master_port) {
    throw Error(
        "hosts, nnodes, node_rank, master_addr and master_port are for spawning workers; give nproc_per_node too");
  }
  if (!is_initialized()) {
    return run_in_new_context(given.backend, {.init_method = given.init_method, .timeout = given.timeout}, fn);
  }
  if (given.backend != "auto" && given.backend != backend()) {
    throw Error("Parallel asks for backend '" + given.backend + "', but a context on '" + backend() + "' exists");
  }
  try {
    fn(get_local_rank());
  } catch (...) {
    record_failure(std::current_exception());
    throw;
  }
}

}  // namespace idist
