// MPI_Init waits for every rank, for ever. This says so when that takes long, and fails the job when it cannot end.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/inspect/survey.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class MpiWatch {
 public:
  MpiWatch(const boost::asio::any_io_executor& executor, events::Journal& journal, workers::WorkerGroup& workers,
           Survey& survey)
      : journal_(journal), workers_(workers), survey_(survey), alarm_(executor, [this] { look(); }) {}

  // A process on this node has just called MPI_Init.
  void watch() {
    began_ = Clock::now();
    has_warned_ = false;
    alarm_.set(began_ + (workers_.assignment().launcher_serves_store ? Seconds(1) + stagger() : Seconds(0)));
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::seconds;

  static constexpr Seconds warning_delay{15};
  static constexpr const char* remedy = "every rank must call it, or add --no-pmi to let each be an MPI job of its own";

  // A survey goes to all nodes, so a large job's nodes must not all make one at once.
  Clock::duration stagger() const { return workers_.assignment().node_rank * std::chrono::milliseconds(100); }

  void look() {
    const auto waiter = workers_.rank_in_mpi_init();
    if (!waiter || workers_.is_stopping()) return;
    if (!workers_.assignment().launcher_serves_store) {
      return workers_.fail_in_mpi(
          *waiter,
          "called MPI_Init, which needs the launcher's store; give --store launcher, or --no-pmi to let each "
          "rank be an MPI job of its own");
    }
    survey_.ask({}, [this, began = began_](const diagnosis::Snapshot& job) {
      if (began == began_) judge(job);
    });
  }

  void judge(const diagnosis::Snapshot& job) {
    const auto waiter = workers_.rank_in_mpi_init();
    if (!waiter || workers_.is_stopping()) return;
    std::vector<int> gone;
    for (const diagnosis::RankState& state : job) {
      if (state.condition == diagnosis::Condition::exited && state.pid != 0) gone.push_back(state.rank);
    }
    if (!gone.empty()) {
      return workers_.fail_in_mpi(*waiter, fmt::format("waits in MPI_Init for {}, which ended without calling it; {}",
                                                       diagnosis::rank_list(gone), remedy));
    }
    const auto waited = Clock::now() - began_;
    if (waited >= warning_delay && !std::exchange(has_warned_, true)) {
      journal_.warn(fmt::format("rank {} has waited {} s in MPI_Init; {}", *waiter, waited / Seconds(1), remedy));
    }
    alarm_.set(Clock::now() + std::clamp<Clock::duration>(waited / 4, Seconds(1), Seconds(60)) + stagger());
  }

  events::Journal& journal_;
  workers::WorkerGroup& workers_;
  Survey& survey_;
  net::Alarm alarm_;
  net::Alarm::Time began_;
  bool has_warned_ = false;
};

}  // namespace idistrun::inspect
