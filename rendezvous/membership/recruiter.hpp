// Keeps one job from being gathered twice. Whoever owns an endpoint listens there and starts to gather, be it one of a
// list or a restarted first node. So a coordinator calls the other endpoints again and again, and the lesser one
// yields.
#pragma once

#include <map>
#include <set>

#include "rendezvous/membership/context.hpp"

namespace idistrun::membership {

class Recruiter {
 public:
  static constexpr Duration interval{500};
  // For an endpoint that some other job or program has taken.
  static constexpr std::chrono::seconds stranger_interval{60};

  Recruiter(Context& context, std::optional<int> own_endpoint) : context_(context) {
    for (int index = 0; index < std::ssize(context.config.endpoints); ++index) {
      if (index != own_endpoint) next_calls_[index] = context.now;
    }
  }

  bool owns(LineId line) const { return lines_.contains(line); }

  void finish(LineId line, Duration pause = interval) {
    next_calls_[lines_.extract(line).mapped()] = context_.now + pause;
    context_.hang_up(line);
  }

  void tick() {
    for (auto& [index, time] : next_calls_) {
      if (context_.now < time) continue;
      const auto open = std::ranges::find_if(lines_, [&](const auto& each) { return each.second == index; });
      if (open != lines_.end()) finish(open->first);
      lines_[context_.call(context_.config.endpoints[index])] = index;
      time = context_.now + 2 * call_patience;
    }
  }

  Time deadline() const {
    Time earliest = never;
    for (const auto& [_, time] : next_calls_) earliest = std::min(earliest, time);
    return earliest;
  }

  void end() {
    while (!lines_.empty()) finish(lines_.begin()->first);
  }

 private:
  Context& context_;
  std::map<int, Time> next_calls_;  // by endpoint
  std::map<LineId, int> lines_;
};

}  // namespace idistrun::membership
