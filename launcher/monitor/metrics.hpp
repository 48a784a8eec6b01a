// One launcher's counters, kept from its events, in Prometheus's text format. Anybody may read them, so they hold no
// command, variable, path or message.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "launcher/diagnosis/rank_state.hpp"
#include "launcher/events/event.hpp"

namespace idistrun::monitor {

// Times are in seconds since the epoch.
class Metrics {
 public:
  void take(const events::JobEvent& event, double now);

  bool has_workers() const { return running_ > 0 && !has_ended_; }
  // `heartbeats` are by local rank.
  std::string text(const std::vector<diagnosis::Heartbeat>& heartbeats) const;

 private:
  using CauseCounts = std::map<events::LoggedCause::Kind, int>;

  double launched_ = 0;
  double generation_began_ = 0;
  std::optional<events::GenerationLayout> layout_;
  int running_ = 0;
  int succeeded_ = 0;
  int failed_ = 0;
  CauseCounts endings_;
  CauseCounts warnings_;
  bool has_ended_ = false;
};

}  // namespace idistrun::monitor
