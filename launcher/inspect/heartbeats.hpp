// Follows the heartbeat pages of one rank's processes.
#pragma once

#include <chrono>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "launcher/diagnosis/rank_state.hpp"
#include "launcher/process/vitals.hpp"
#include "rendezvous/protocol/evidence.hpp"
#include "runtime/base/heartbeat_page.hpp"

namespace idistrun::inspect {

class Heartbeats {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // Ignores memory that is no such page.
  void add(const process::Vitals& vitals, int memory);
  // Reads the pages, and lets go of those whose process has ended.
  void refresh();
  // The silence so far does not count, since the rank has been waiting for others.
  void excuse_silence() { silent_since_ = Time::clock::now(); }
  // Nor does its time in sections, since it could not run.
  void excuse_all();

  bool has_pages() const { return !senders_.empty(); }
  Time last_beat() const { return last_beat_; }
  bool holds_term() const;
  diagnosis::Heartbeat state() const;
  std::optional<membership::ToldStep> last_step() const;
  // The first step, and the seconds from it to the last. Nothing if the steps have started over.
  std::optional<std::pair<std::int64_t, double>> steps_since() const;

 private:
  struct Sender {
    process::Vitals vitals;
    std::shared_ptr<const void> mapping;
    idist::heartbeats::Page seen{};
    std::map<std::uint64_t, Time> sections;  // since when, by serial
  };

  void read(Sender& sender);
  void note_progress(const idist::heartbeats::Page& page);

  std::vector<Sender> senders_;
  Time last_beat_;
  Time silent_since_;
  std::deque<idist::heartbeats::Step> steps_;  // the recent ones, of which the rate is taken
  std::optional<idist::heartbeats::Step> first_step_;
  std::vector<diagnosis::Heartbeat::Number> numbers_;
};

}  // namespace idistrun::inspect
