// The clocks of a coordinator's wait for nodes: when a generation may start, when it must, and when to tell the nodes.
#pragma once

#include <algorithm>
#include <string>

#include "rendezvous/protocol/context.hpp"

namespace idistrun::membership {

// The founder of an elastic job may be a restarted node of one that goes on, which needs this long to find it.
inline constexpr Duration founder_wait{1500};

class Gathering {
 public:
  explicit Gathering(const Context& context)
      : context_(context),
        timeout_(context.began + context.config.join_timeout),
        earliest_start_(context.now),
        next_news_(context.now + context.timing.beat()) {}

  void renew_timeout() { timeout_ = context_.now + context_.config.join_timeout; }
  bool has_timed_out() const { return context_.now >= timeout_; }
  Duration left() const { return std::chrono::ceil<Duration>(std::max(timeout_, context_.now) - context_.now); }
  void restart() {
    renew_timeout();
    earliest_start_ = context_.now;
    next_news_ = context_.now + context_.timing.beat();
  }

  // For nodes that may be on their way.
  void wait_at_least(Duration wait) { earliest_start_ = context_.now + wait; }
  void expect_no_more() { earliest_start_ = std::min(earliest_start_, context_.now); }
  bool has_waited() const { return context_.now >= earliest_start_; }
  Time wait_end() const { return has_waited() ? never : earliest_start_; }

  // The last call runs while enough nodes are there.
  void call_last(Duration wait) { last_call_end_ = std::min(last_call_end_, context_.now + wait); }
  void cancel_last_call() { last_call_end_ = never; }
  bool is_over() const { return context_.now >= end(); }

  // A node on `host` says that this job has started elsewhere, and has no coordinator for now.
  void hold_back(const std::string& host) {
    has_news_ = has_news_ || !is_held();
    held_by_ = host;
    held_until_ = context_.now + 3 * founder_wait;
  }
  bool is_held() const { return context_.now < held_until_; }
  std::string held_by() const { return is_held() ? held_by_ : ""; }

  // News of the roster rides on the beat. Sent at each join, it would cost the square of the node count.
  void note_news() { has_news_ = true; }
  bool take_news() {
    if (!has_news_ || context_.now < next_news_) return false;
    has_news_ = false;
    next_news_ = context_.now + context_.timing.beat();
    return true;
  }

  // Stale workers are looked at with each beat, however many nodes they concern.
  Time deadline(bool has_stale_workers) const {
    const Time earliest = std::min(has_news_ ? next_news_ : never, wait_end());
    if (has_stale_workers || is_held()) return std::min(earliest, context_.now + context_.timing.beat());
    return std::min(earliest, !is_over() ? end() : !has_timed_out() ? timeout_ : never);
  }

 private:
  Time end() const { return std::min(std::max(last_call_end_, earliest_start_), timeout_); }

  const Context& context_;
  Time timeout_;
  Time earliest_start_;  // of a new job, or else of one that is not full
  Time last_call_end_ = never;
  std::string held_by_;
  Time held_until_;
  bool has_news_ = false;
  Time next_news_;
};

}  // namespace idistrun::membership
