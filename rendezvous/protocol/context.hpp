// What the parts of one agent's state machine share: its settings, its promises, the time, and the actions so far.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "rendezvous/protocol/effects.hpp"
#include "rendezvous/protocol/judge.hpp"
#include "rendezvous/protocol/quorum.hpp"
#include "rendezvous/protocol/timing.hpp"

namespace idistrun::membership {

inline constexpr Time never = Time::max();
inline constexpr std::size_t deaths_remembered = 1 << 16;

struct Config {
  Hello hello;
  std::vector<Contact> endpoints;  // at least one, which with a registry gives only rank 0's port
  bool has_registry = false;
  std::string advice;  // said with each report on the wait for other nodes
  Duration join_timeout{};
  Duration last_call{};  // the wait for more nodes once enough have joined
  std::optional<Duration> time_limit;
  int first_workers = 1;
  int max_restarts = 0;
  std::optional<int> max_regroupings;
  bool serves_store = true;
  Judge judge;
  Duration time_of_day{};  // since 1970, as the agent starts. Only tells the older of two jobs
};

struct Context {
  Context(Config settings, Time start)
      : config(std::move(settings)),
        timing(config.hello.node_timeout),
        now(start),
        began(start),
        woke(start),
        heard(start),
        lease_start(start),
        random_(std::hash<std::string>()(id())) {}

  const NodeId& id() const { return config.hello.id; }
  bool is_elastic() const { return config.hello.bounds.is_elastic; }

  ClockReading stamp() const { return std::chrono::floor<ClockReading>(now - began); }
  Time time_of(ClockReading own) const { return began + std::min(own, stamp()); }
  Duration since(Time time) const { return std::chrono::ceil<Duration>(now - time); }
  // An agent that was itself suspended must not wake up and blame everyone else.
  Time lease_end(Time last) const { return std::max(last, woke) + timing.lease(); }
  Duration jitter(Duration most) { return Duration(random_() % (most.count() + 1)); }

  ConnectionId call(Contact contact) {
    last_connection_ += 2;
    actions.emplace_back(Dial{last_connection_, std::move(contact)});
    return last_connection_;
  }
  void send(ConnectionId connection, Message message) { actions.emplace_back(Send{connection, std::move(message)}); }
  void hang_up(ConnectionId connection) { actions.emplace_back(HangUp{connection}); }
  void reply(ConnectionId connection, Message message) {
    send(connection, std::move(message));
    hang_up(connection);
  }
  // One at a time, also between parts that come and go.
  void exchange(std::int64_t version, std::optional<ClusterState> proposal) {
    is_exchanging = true;
    actions.emplace_back(Exchange{version, std::move(proposal)});
  }
  void assign(AgentAction duty) { actions.emplace_back(std::move(duty)); }
  void warn(std::string text) { assign(Warn{std::move(text)}); }

  void note_gone(const NodeId& id) {
    if (!gone_.try_emplace(id, now).second) return;
    deaths.push_back(id);
    gone_order_.push_back(id);
    if (gone_order_.size() <= deaths_remembered) return;
    gone_.erase(gone_order_.front());
    gone_order_.pop_front();
  }
  // Known to be, with its workers, as opposed to silent.
  bool is_gone(const NodeId& id) const { return gone_.contains(id); }
  Time gone_since(const NodeId& id) const { return gone_.at(id); }

  // Owed after each change of `cluster_state`.
  void back_cluster_state() {
    if (has_a_vote(*cluster_state, id())) backed = {cluster_state->term, cluster_state->index};
  }

  Config config;
  Timing timing;
  Time now;
  Time began;
  Time woke;
  int job_port = 0;  // while this agent has it
  bool is_exchanging = false;

  int term = 0;  // it follows no coordinator of an earlier one, and votes only in later ones
  std::optional<ClusterState> cluster_state;
  // The term and index of the last cluster state in which it had a vote, by which it judges candidates. By a later one
  // it could turn down all who still need its vote, and yet not stand itself (Raft thesis, 4.2.2).
  std::pair<int, int> backed;
  Time heard;  // any coordinator, or gave a vote. No lease that this agent has backed counts from a later time

  Time lease_start;  // under the last coordinator that it has lost

  int succeeded = unstated;  // the generation with which the job has, by another node's Goodbye or the registry

  std::vector<Contact> suspects;  // that have closed a connection in order, for the DeathWatch to take
  std::vector<NodeId> deaths;     // for the coordinator to take
  std::vector<Action> actions;

 private:
  std::map<NodeId, Time> gone_;
  std::deque<NodeId> gone_order_;
  ConnectionId last_connection_ = 0;
  std::minstd_rand random_;
};

}  // namespace idistrun::membership
