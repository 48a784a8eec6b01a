// Running a function on every rank, whoever starts the processes.
#pragma once

#include <chrono>
#include <functional>
#include <idist/context.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

/// For spawn().
struct SpawnOptions {
  /// Several nodes each call spawn with the same address and port, or the same `init_method`.
  int nnodes = 1;
  /// Required with file://; otherwise the nodes can be left to number themselves.
  std::optional<int> node_rank;
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  /// As in InitOptions.
  std::string init_method = "env://";
  std::chrono::milliseconds timeout = default_timeout;
  /// Starts `nproc_per_node` workers on each of these over ssh, in place of a call of spawn on each node. They are
  /// written as for idistrun's -H, and need this executable at the same path.
  std::vector<std::string> hosts;
};

/// Calls `fn(local_rank)` in `nproc_per_node` new processes that have joined one job, and waits for them.
/// A failure is thrown as SpawnError. The workers are this executable, started by idistrun: each runs `main` again up
/// to this call, in which earlier calls of spawn do nothing, and exits at its end.
void spawn(std::string_view backend, const std::function<void(int)>& fn, int nproc_per_node,
           const SpawnOptions& options = {});

/// For Parallel.
struct ParallelOptions {
  /// As for initialize().
  std::string backend = "auto";
  /// Given: spawn this many workers. Left out: join the launcher's job, or run alone.
  std::optional<int> nproc_per_node;
  /// As in SpawnOptions. These four need `nproc_per_node`.
  std::optional<int> nnodes;
  std::optional<int> node_rank;
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  /// As in InitOptions.
  std::string init_method = "env://";
  std::chrono::milliseconds timeout = default_timeout;
  /// As in SpawnOptions. It needs `nproc_per_node`.
  std::vector<std::string> hosts;
};

/// Lets one program run alone, under any launcher, or with workers of its own.
class Parallel {
 public:
  explicit Parallel(ParallelOptions options = {}) : options_(std::move(options)) {}

  /// Calls `fn(local_rank, args...)` between initialize() and finalize(), or in the context that already exists.
  /// An exception is recorded for the launcher's report, and passes on to the caller.
  template <class Fn, class... Args>
  void run(Fn&& fn, Args&&... args) const {
    run_erased([&](int local_rank) { std::invoke(std::forward<Fn>(fn), local_rank, std::forward<Args>(args)...); });
  }

 private:
  void run_erased(const std::function<void(int)>& fn) const;

  ParallelOptions options_;
};

}  // namespace idist
#pragma GCC visibility pop
