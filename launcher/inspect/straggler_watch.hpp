// Reports a rank that steadily keeps the others waiting. A node whose pulses often find its ranks in a call tells node
// 0, which surveys the job for as long as it has a suspect. It does so less often while nothing comes of it, since
// some jobs wait for their network all the time, and a survey costs each rank some work.
#pragma once

#include <algorithm>
#include <deque>
#include <numeric>
#include <utility>

#include "launcher/diagnosis/quantities.hpp"
#include "launcher/diagnosis/straggler.hpp"
#include "launcher/inspect/survey.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class StragglerWatch {
 public:
  StragglerWatch(const boost::asio::any_io_executor& executor, const job::HangSpec& spec, events::Journal& journal,
                 const workers::WorkerGroup& workers, const LocalRanks& ranks, Survey& survey, SendNote send)
      : spec_(spec),
        window_(std::chrono::duration<double>(spec.straggler_warn).count()),
        journal_(journal),
        workers_(workers),
        ranks_(ranks),
        survey_(survey),
        send_(std::move(send)),
        alarm_(executor, [this] { investigate(); }) {}

  void begin() {
    alarm_.set(std::nullopt);
    trail_ = diagnosis::StragglerTrail(window_);
    shares_.clear();
    telling_ = surveying_ = {};
    is_investigating_ = false;
  }

  void after_pulse() {
    const Time earlier = std::exchange(pulsed_, Time::clock::now());
    if (window_ == 0 || workers_.is_stopping() || workers_.assignment().world_size == 1) return;
    int waiting = 0;
    bool has_progressed = false;
    for (const WatchedRank& rank : ranks_.watched()) {
      const auto probe = rank.main_probe();
      waiting += probe && probe->waiting_since() ? 1 : 0;
      has_progressed = has_progressed || (probe && probe->progressed() >= earlier);
    }
    // One of them may be the straggler, which never waits.
    shares_.push_back(waiting / std::max(static_cast<double>(ranks_.watched().size()) - 1, 1.0));
    if (shares_.size() > pulses_kept) shares_.pop_front();
    const double share = std::reduce(shares_.begin(), shares_.end()) / static_cast<double>(shares_.size());
    // A job that stands still is left to the hang watch, which a survey would disturb.
    if (shares_.size() < least_pulses || share < least_waiting_share || !has_progressed || !telling_.is_due()) return;
    telling_.put_off(window_, longest_telling_pause);
    workers_.assignment().node_rank == 0 ? consider() : send_({0, membership::MuchWaiting{}});
  }

  void hear(const membership::Note& note) {
    if (std::holds_alternative<membership::MuchWaiting>(note.body)) consider();
  }

 private:
  using Time = net::Alarm::Time;

  static constexpr std::size_t least_pulses = 3, pulses_kept = 15;
  static constexpr double least_waiting_share = diagnosis::least_straggler_share * 2 / 3;

  // In windows. Their sum is how long a straggler can go unnoticed.
  static constexpr double longest_telling_pause = 0.125, longest_surveying_pause = 0.5;

  struct Pace {
    Time next;
    double windows = 0.125;

    bool is_due() const { return Time::clock::now() >= next; }
    void put_off(double window, double most_windows) {
      next = Time::clock::now() + diagnosis::duration_of(windows * window);
      windows = std::min(2 * windows, most_windows);
    }
  };

  void consider() {
    if (window_ > 0 && !is_investigating_ && surveying_.is_due()) investigate();
  }

  void investigate() {
    if (workers_.is_stopping() || workers_.is_idle()) return;
    is_investigating_ = true;
    survey_.ask({.usage = true}, [this, asked = Time::clock::now()](const diagnosis::Snapshot& job) {
      if (workers_.is_stopping()) return;
      if (const auto straggler = trail_.take(job)) act_on(*straggler);
      const auto pause = trail_.next_survey();
      is_investigating_ = pause.has_value();
      pause ? alarm_.set(asked + diagnosis::duration_of(*pause)) : surveying_.put_off(window_, longest_surveying_pause);
    });
  }

  void act_on(const diagnosis::StragglerTrail::Straggler& straggler) {
    if (straggler.is_news) {
      journal_.warn(straggler.reason, /*is_of_job=*/true);
      if (workers_.assignment().node_count > 1) send_({.body = membership::HangWarning{straggler.reason}});
    }
    // Each time, since a spare may have come meanwhile.
    if (spec_.swaps_stragglers) send_({.body = membership::SwapRequest{straggler.reason}});
  }

  const job::HangSpec& spec_;
  double window_;
  events::Journal& journal_;
  const workers::WorkerGroup& workers_;
  const LocalRanks& ranks_;
  Survey& survey_;
  SendNote send_;
  net::Alarm alarm_;
  diagnosis::StragglerTrail trail_{window_};
  std::deque<double> shares_;  // of this node's ranks that were in a call, at each of the last pulses
  Time pulsed_;
  Pace telling_, surveying_;
  bool is_investigating_ = false;  // a survey is under way, or the alarm is set for one
};

}  // namespace idistrun::inspect
