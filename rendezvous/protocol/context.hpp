// What the parts of one agent's state machine share: its settings, the time, who is gone, and the actions so far.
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
#include "rendezvous/protocol/timing.hpp"

namespace idistrun::membership {

inline constexpr Time never = Time::max();
inline constexpr std::size_t deaths_remembered = 1 << 16;

struct Config {
  Hello hello;
  std::vector<Contact> endpoints;  // at least one, which with a registry gives only rank 0's port
  bool has_registry = false;
  std::string advice;      // said with each report on the wait for other nodes
  Duration quiet_start{};  // puts off the first such report, while a shorter limit than join_timeout may end the wait
  Duration join_timeout{};
  Duration last_call{};  // the wait for more nodes once enough have joined
  std::optional<Duration> time_limit;
  int first_workers = 1;
  int max_restarts = 0;
  RestartPolicy restart_policy;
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
        random_(std::hash<std::string>()(id())) {}

  const NodeId& id() const { return config.hello.id; }
  bool is_elastic() const { return config.hello.bounds.is_elastic; }
  Contact own_contact(std::string address = "") const {
    return {id(), config.hello.host, std::move(address), config.hello.peer_port};
  }
  // Without an address it is on the machine that wrote it down, and this one would answer or refuse in its place.
  bool can_call(const Contact& contact) const { return !contact.address.empty() || contact.host == config.hello.host; }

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
  void assign(AgentAction action) { actions.emplace_back(std::move(action)); }
  void warn(Reason reason) { assign(Warn{std::move(reason)}); }
  void warn(std::string text) { warn(Reason{.kind = Reason::Kind::other, .text = std::move(text)}); }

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

  Config config;
  Timing timing;
  Time now;
  Time began;
  Time woke;
  int job_port = 0;  // while this agent has it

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
