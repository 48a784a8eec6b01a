// MPI moves data only while somebody calls it, so one thread tests all requests under way and enforces their timeouts.
// Every MPI call of the backend happens under one lock, which is what MPI_THREAD_SERIALIZED asks.
#pragma once

#include <mpi.h>

#include <chrono>
#include <exception>
#include <functional>
#include <vector>

#include "runtime/backends/mpi/module.hpp"

namespace idist::detail::mpi {

// Throws std::runtime_error with MPI's own text.
void check(int code);

MpiWorld start();
void give_up();

// Runs `calls` under the lock, unless MPI has been finalized or the process is ending.
void exclusively(const std::function<void()>& calls);

struct Requests {
  std::vector<MPI_Request> all;

  MPI_Request* add() { return &all.emplace_back(MPI_REQUEST_NULL); }
};

struct Task {
  // Runs at once, under the lock.
  std::function<void(Requests&)> post;
  // Runs later on the progress thread, without the lock. `source` is the sender to the first request. It owns the
  // buffers, and after a failure is never destroyed, since MPI may still write to them.
  std::function<void(int source, std::exception_ptr)> done;
  std::chrono::milliseconds timeout;
  // Tasks of one queue are done in the order of submission. Null for none.
  const void* queue = nullptr;
};

void submit(Task task);

}  // namespace idist::detail::mpi
