// Keeps one job from being gathered twice. Whoever owns an endpoint listens there and starts to gather, be it one of a
// list or a restarted first node. So a coordinator calls the other endpoints again and again, and the lesser one
// yields. While a job has no coordinator, its voters call in its place.
#pragma once

#include <map>

#include "rendezvous/protocol/context.hpp"

namespace idistrun::membership {

class Recruiter {
 public:
  static constexpr Duration interval{500};

  Recruiter(Context& context, std::optional<int> own_endpoint) : context_(context) {
    for (int index = 0; index < std::ssize(context.config.endpoints); ++index) {
      if (index != own_endpoint) next_calls_[index] = context.now;
    }
  }
  Recruiter(const Recruiter&) = delete;
  ~Recruiter() {
    while (!connections_.empty()) finish(connections_.begin()->first);
  }

  bool owns(ConnectionId connection) const { return connections_.contains(connection); }

  void finish(ConnectionId connection) {
    connections_.erase(connection);
    context_.hang_up(connection);
  }

  // For a twin's coordinator, which may be at none of the endpoints.
  void call(const Contact& contact) {
    if (context_.now < next_extra_call_) return;
    next_extra_call_ = context_.now + interval;
    connections_[context_.call(contact)] = context_.now;
  }

  // Calls overlap, since a name may move from a silent machine to a new one.
  void tick() {
    while (!connections_.empty() && context_.now > connections_.begin()->second + 2 * call_timeout)
      finish(connections_.begin()->first);
    for (auto& [index, time] : next_calls_) {
      if (context_.now < time) continue;
      connections_[context_.call(context_.config.endpoints[index])] = context_.now;
      time = context_.now + interval;
    }
  }

  Time deadline() const {
    Time earliest = never;
    for (const auto& [_, time] : next_calls_) earliest = std::min(earliest, time);
    return earliest;
  }

 private:
  Context& context_;
  std::map<int, Time> next_calls_;            // by endpoint
  std::map<ConnectionId, Time> connections_;  // and when they were called
  Time next_extra_call_;
};

}  // namespace idistrun::membership
