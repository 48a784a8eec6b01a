// This process's membership of a job, from initialize() or sync() to finalize().
#pragma once

#include <idist/context.hpp>
#include <memory>
#include <vector>

#include "runtime/bootstrap/backend_choice.hpp"
#include "runtime/collectives/communicator.hpp"
#include "runtime/collectives/peer_watch.hpp"
#include "runtime/collectives/stall_watch.hpp"

namespace idist::detail {

class Job {
 public:
  // A process alone.
  Job();
  Job(std::string_view backend, const InitOptions& options, const Variables& variables, std::optional<int> local_rank);
  // On the channels of a process group that the caller made.
  Job(const Placement& placement, Channels channels, std::optional<int> local_rank);

  const Backends& backends() const { return backends_; }
  const Layout& layout() const { return layout_; }
  const std::shared_ptr<Communicator>& world() const { return groups_.front(); }

  std::shared_ptr<Communicator> new_group(std::vector<int> ranks, const GroupOptions& options);
  // The caller owns it, and has finished with it by the time that `group` has concluded.
  std::shared_ptr<Communicator> side_group(const Communicator& group) const;

  // Collective. Throws if the ranks disagreed. An exiting process leaves its devices alone: their runtime may be gone.
  void conclude(bool is_exiting);
  // Collective. Concludes unless that has been done. The rest makes only such calls as joining has made.
  void leave(bool is_exiting);
  // Closes the connections without telling the other ranks, so that they fail at once.
  void abandon();

 private:
  void make_world(Placement placement, Channels channels, std::optional<int> local_rank);

  Backends backends_;
  Layout layout_;
  std::vector<std::shared_ptr<Communicator>> groups_;
  StallWatch stall_watch_;
  PeerWatch peer_watch_;
  bool has_concluded_ = false;
};

// These two are in context.cpp, which holds the job.
void adopt_job(int rank, int size, Channels channels);
void abandon_job();

}  // namespace idist::detail
