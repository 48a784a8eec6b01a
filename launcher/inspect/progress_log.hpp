// Puts a node's progress into the event log, as its first rank that tells of any has it. Entries come often at first
// and then ever less so, which suits a job of a minute and one of a month.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <vector>

#include "launcher/events/journal.hpp"
#include "launcher/inspect/watched_rank.hpp"

namespace idistrun::inspect {

class ProgressLog {
 public:
  explicit ProgressLog(events::Journal& journal) : journal_(journal) {}

  void begin() {
    began_ = Time::clock::now();
    logged_ = {};
    last_.reset();
  }

  void consider(const std::vector<WatchedRank>& ranks, const job::RankAssignment& assignment) {
    const Time now = Time::clock::now();
    if (now - logged_ >= std::clamp<Time::duration>((now - began_) / 10, least_pause, longest_pause))
      write(ranks, assignment);
  }

  // Unless nothing has changed.
  void write(const std::vector<WatchedRank>& ranks, const job::RankAssignment& assignment) {
    for (int local_rank = 0; local_rank < std::ssize(ranks); ++local_rank) {
      const diagnosis::Heartbeat beat = ranks[local_rank].heartbeats().state();
      if (!beat.step && beat.numbers.empty()) continue;
      if (last_ && last_->step == beat.step && last_->numbers == beat.numbers) return;
      events::Progressed event{assignment.generation, assignment.first_rank + local_rank, beat.step, beat.rate};
      for (const auto& [name, value] : beat.numbers) event.numbers[name] = std::strtod(value.c_str(), nullptr);
      if (const auto since = ranks[local_rank].heartbeats().steps_since())
        std::tie(event.first_step, event.stepping_seconds) = *since;
      last_ = beat;
      logged_ = Time::clock::now();
      return journal_.emit(event);
    }
  }

 private:
  using Time = Probe::Time;

  static constexpr std::chrono::seconds least_pause{2}, longest_pause{600};

  events::Journal& journal_;
  Time began_;
  Time logged_;
  std::optional<diagnosis::Heartbeat> last_;
};

}  // namespace idistrun::inspect
