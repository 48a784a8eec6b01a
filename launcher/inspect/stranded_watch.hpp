// Ends the ranks that put off SIGTERM until a collective which can never be reached, because a rank is gone. NCCL does
// not notice that, so they would wait out --shutdown-timeout, and the restart with them.
#pragma once

#include <algorithm>

#include "launcher/inspect/local_ranks.hpp"
#include "launcher/inspect/survey.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class StrandedWatch {
 public:
  StrandedWatch(workers::WorkerGroup& workers, LocalRanks& ranks, Survey& survey)
      : workers_(workers), ranks_(ranks), survey_(survey) {}

  void after_pulse() {
    if (!workers_.is_stopping() || stranded().empty() || std::exchange(is_asking_, true)) return;
    survey_.ask({}, [this](const diagnosis::Snapshot& job) {
      is_asking_ = false;
      if (std::ranges::count(job, diagnosis::Condition::exited, &diagnosis::RankState::condition) == 0) return;
      for (const int local_rank : stranded()) workers_.end_stranded(local_rank);
    });
  }

 private:
  std::vector<int> stranded() const {
    constexpr double least_wait = 3;
    return ranks_.holding_term_in_call(least_wait);
  }

  workers::WorkerGroup& workers_;
  LocalRanks& ranks_;
  Survey& survey_;
  bool is_asking_ = false;
};

}  // namespace idistrun::inspect
