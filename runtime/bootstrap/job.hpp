// This process's membership of a job, from initialize() or sync() to finalize().
#pragma once

#include <idist/context.hpp>
#include <memory>
#include <vector>

#include "runtime/bootstrap/backend_choice.hpp"
#include "runtime/bootstrap/bootstrap.hpp"
#include "runtime/collectives/communicator.hpp"
#include "runtime/collectives/stall_watch.hpp"

namespace idist::detail {

// What sync() found in the caller's process group.
struct Adopted {
  int rank;
  int size;
  Channels channels;
};

class Job {
 public:
  // A process alone.
  Job();
  Job(std::string_view backend, const InitOptions& options, const Variables& variables, std::optional<int> local_rank);
  Job(Adopted group, const Variables& variables, std::optional<int> local_rank);

  const BackendChoice& backend() const { return backend_; }
  const Layout& layout() const { return layout_; }
  c10::Device device() const { return device_; }
  const std::shared_ptr<Communicator>& world() const { return groups_.front(); }

  std::shared_ptr<Communicator> new_group(std::vector<int> ranks);

  // Collective. Throws if the ranks disagreed. At the end of the process CUDA may be gone already, and is left alone.
  void leave(bool is_exiting);
  // Closes the connections without a word, so that the other ranks fail at once.
  void abandon();

 private:
  void introduce(Placement placement, std::optional<int> local_rank);
  void settle_on_shared_memory(std::optional<int> refusing, std::optional<int> insisting);
  bool share_memory(int number, Communicator& group) const;
  Channel connect_gpu(int number, const std::vector<int>& ranks) const;

  BackendChoice backend_;
  std::chrono::milliseconds timeout_ = default_timeout;
  Layout layout_;
  c10::Device device_ = c10::kCPU;
  std::shared_ptr<Bootstrap> bootstrap_;
  std::vector<std::shared_ptr<Communicator>> groups_;
  StallWatch stall_watch_;
};

// These two are in context.cpp, which holds the job.
void adopt(Adopted group);
void abandon_job();

}  // namespace idist::detail
