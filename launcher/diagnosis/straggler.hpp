// Finds a rank that steadily keeps the others waiting, from the times at which ranks have entered their collectives.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "launcher/diagnosis/rank_state.hpp"
#include "rendezvous/protocol/reason.hpp"

namespace idistrun::diagnosis {

// Of the job's time. Less is not worth a report.
inline constexpr double least_straggler_share = 0.15;

// What the ranks have cost each other in a stretch of collectives. Times are in seconds, and since the epoch.
struct DelaySample {
  struct Rank {
    double lost = 0;           // how long it came after most of the others, less how long it waited itself
    double steadily_lost = 0;  // without its few longest delays, which may be checkpoints
    double first_late = 0;
  };

  double begin = 0;
  double end = 0;
  std::vector<Rank> ranks;
};

// Of the collectives that all members remember, and that were complete only `after`. Nothing if they are too few.
std::optional<DelaySample> sample_delays(const Snapshot& job, double after);

// Follows one suspect through a generation's surveys.
class StragglerTrail {
 public:
  // A rank is a straggler once it has been slow for `window` seconds.
  explicit StragglerTrail(double window) : window_(window) {}

  struct Straggler {
    membership::Reason reason;
    bool is_news = false;  // the first time, and whenever it has lasted twice as long
  };
  std::optional<Straggler> take(const Snapshot& job);

  // In seconds. Nothing without a suspect.
  std::optional<double> next_survey() const;

 private:
  struct Suspect {
    int rank = 0;
    double since = 0;
    double lost = 0;
    double sampled = 0;
    int samples = 0;
    bool has_missed = false;  // in the last sample
    double reported = 0;      // how long it had lasted then
  };

  void follow(const DelaySample& sample);

  double window_;
  double sampled_until_ = 0;
  int empty_surveys_ = 0;
  std::optional<Suspect> suspect_;
};

}  // namespace idistrun::diagnosis
