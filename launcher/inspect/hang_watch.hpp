// Turns long waits into reports and failures. A node whose ranks have waited too long tells node 0, which surveys the
// job and judges. So a healthy job sends nothing, and a lost note is made up for by the next.
#pragma once

#include <algorithm>
#include <utility>

#include "launcher/diagnosis/hang.hpp"
#include "launcher/inspect/survey.hpp"

namespace idistrun::inspect {

class HangWatch {
 public:
  HangWatch(const job::HangSpec& spec, events::Journal& journal, workers::WorkerGroup& workers, Survey& survey,
            SendNote send)
      : spec_(spec), journal_(journal), workers_(workers), survey_(survey), send_(std::move(send)) {}

  void begin() { reported_.reset(); }

  void ranks_waited(double seconds, bool has_overrun) {
    const Stalled stalled{as_seconds(spec_.warn.value_or(cli::Duration())),
                          as_seconds(spec_.timeout.value_or(cli::Duration())), has_overrun ? 0 : seconds};
    if (workers_.is_stopping() || !(has_overrun || is_past(stalled.warn, seconds) || is_past(stalled.timeout, seconds)))
      return;
    workers_.assignment().node_rank == 0 ? investigate(stalled) : send_({0, stalled});
  }

  void hear(const membership::Note& note) {
    if (const auto* stalled = std::get_if<membership::Stalled>(&note.body)) {
      investigate(*stalled);
    } else if (const auto* warning = std::get_if<membership::HangWarning>(&note.body)) {
      if (note.from != workers_.assignment().node_rank) journal_.warn(warning->reason, /*is_of_job=*/true);
    } else if (const auto* timeout = std::get_if<membership::HangTimeout>(&note.body)) {
      workers_.fail(timeout->culprit);
    }
  }

 private:
  using Time = net::Alarm::Time;
  using Stalled = membership::Stalled;
  struct Reported {
    Time time;
    double seconds = 0;
    std::vector<int> suspects;
  };

  static double as_seconds(std::chrono::duration<double> duration) { return duration.count(); }
  static bool is_past(double limit, double seconds) { return limit > 0 && seconds >= limit; }

  void investigate(const Stalled& stalled) {
    // A survey disturbs ranks that are at work, so a long wait gets ever fewer, except when the timeout is due.
    constexpr double least_pause = 0.3, longest_pause = 60;
    const double overdue = stalled.waited - (is_past(stalled.timeout, stalled.waited) ? stalled.timeout : 0);
    const double pause = std::clamp(overdue / 8, least_pause, longest_pause);
    if (is_investigating_ || workers_.is_stopping() || as_seconds(Time::clock::now() - investigated_) < pause) return;
    is_investigating_ = true;
    const auto close = [this] {
      is_investigating_ = false;
      investigated_ = Time::clock::now();
    };
    survey_.ask({}, [this, stalled, close](const diagnosis::Snapshot& glance) {
      const auto suspicion = judge(glance, stalled);
      if (!suspicion || (!suspicion->failure && !is_news(*suspicion))) return close();
      // Stacks can need a signal, so only suspects are asked. The second look also confirms the first.
      survey_.ask({.stacks = {suspicion->suspects.begin(), suspicion->suspects.end()}},
                  [this, stalled, close, suspects = suspicion->suspects](const diagnosis::Snapshot& job) {
                    close();
                    if (const auto hang = judge(job, stalled); hang && hang->suspects == suspects) act_on(*hang, job);
                  });
    });
  }

  // The result has a failure only if a timeout is due.
  std::optional<diagnosis::Hang> judge(const diagnosis::Snapshot& job, const Stalled& limits) const {
    if (workers_.is_stopping()) return std::nullopt;
    if (auto overrun = diagnosis::find_overrun(job)) return overrun;
    std::optional<diagnosis::Hang> late = limits.timeout > 0 ? diagnosis::find_hang(job, limits.timeout) : std::nullopt;
    if (late && late->failure) return late;
    std::optional<diagnosis::Hang> early = limits.warn > 0 ? diagnosis::find_hang(job, limits.warn) : std::nullopt;
    if (!early) return late;
    early->failure.reset();
    return early;
  }

  // The same hang is reported again each time that it has lasted twice as long.
  bool is_news(const diagnosis::Hang& hang) const {
    return !reported_ || hang.suspects != reported_->suspects || hang.seconds >= 2 * reported_->seconds ||
           hang.seconds < as_seconds(Time::clock::now() - reported_->time);
  }

  void act_on(const diagnosis::Hang& hang, const diagnosis::Snapshot& job) {
    if (is_news(hang)) {
      reported_ = {Time::clock::now(), hang.seconds, hang.suspects};
      journal_.warn(hang.report, /*is_of_job=*/true);
      if (workers_.assignment().node_count > 1) send_({.body = membership::HangWarning{hang.report}});
    }
    if (!hang.failure) return;
    // Not the culprit's node, which has handed in its evidence already if all its workers have exited.
    send_({job[hang.waiter].node, membership::HangTimeout{*hang.failure}});
  }

  const job::HangSpec& spec_;
  events::Journal& journal_;
  workers::WorkerGroup& workers_;
  Survey& survey_;
  SendNote send_;
  bool is_investigating_ = false;
  Time investigated_;
  std::optional<Reported> reported_;
};

}  // namespace idistrun::inspect
