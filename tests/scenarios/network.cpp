#include "tests/scenarios/network.hpp"

#include <string>
#include <utility>

#include "rendezvous/protocol/timing.hpp"

namespace simulation {
namespace {

constexpr int first_door = 2000;

std::string address_of(int host) { return "n" + std::to_string(host); }

}  // namespace

Network::Network(Agenda& agenda, Duration latency, Duration entry_lifetime, std::function<void(int, Arrival)> deliver)
    : agenda_(agenda), latency_(latency), entry_lifetime_(entry_lifetime), deliver_(std::move(deliver)) {}

int Network::attach(int agent, int host) {
  agents_[agent] = {host, true};
  listeners_[{host, first_door + agent}] = agent;
  return first_door + agent;
}

bool Network::take_job_port(int agent) {
  return listeners_.try_emplace({agents_.at(agent).host, job_port}, agent).first->second == agent;
}

void Network::leave_job_port(int agent) {
  const auto held = listeners_.find({agents_.at(agent).host, job_port});
  if (held != listeners_.end() && held->second == agent) listeners_.erase(held);
}

void Network::detach(int agent) {
  Agent& state = agents_.at(agent);
  state.is_up = false;
  leave_job_port(agent);
  listeners_.erase({state.host, first_door + agent});
  while (!state.ends.empty()) hang_up(agent, state.ends.begin()->first);
}

void Network::kill(int agent) {
  for (const auto& [_, end] : agents_.at(agent).ends) {
    if (end.connection && end.connection->messages > 2) end.connection->ends_in_reset = agenda_.below(2) == 0;
  }
  detach(agent);
}

const Network::Cut* Network::cut_between(int from, int to, Time time) const {
  for (const Cut& cut : cuts_) {
    const bool applies = (cut.from == from || cut.from == anywhere) && (cut.to == to || cut.to == anywhere);
    if (from != to && applies && time >= cut.begin && time < cut.end) return &cut;
  }
  return nullptr;
}

bool Network::is_passable(int one, int other) const {
  return !cut_between(one, other, agenda_.now()) && !cut_between(other, one, agenda_.now());
}

Route Network::route(int from, int to, int port) const { return {address_of(to), port, address_of(from), from == to}; }

void Network::call(int agent, ConnectionId id, const Contact& contact,
                   const std::function<Event(const Route&)>& answered) {
  Agent& caller = agents_.at(agent);
  caller.ends[id] = {};
  const bool is_self = contact.port == 0;
  const int host = contact.address.empty() ? caller.host : std::stoi(contact.address.substr(1));
  agenda_.after(is_self ? 0ms : agenda_.below(3 * latency_),
                [=, this, port = is_self ? first_door + agent : contact.port] {
                  try_call(agent, id, host, port, agenda_.now() + call_timeout, answered);
                });
}

void Network::try_call(int agent, ConnectionId id, int host, int port, Time end,
                       const std::function<Event(const Route&)>& answered) {
  Agent& caller = agents_.at(agent);
  if (!caller.ends.contains(id)) return;
  const auto listener = listeners_.find({host, port});
  const bool is_asleep = listener != listeners_.end() && listener->second != agent &&
                         agents_.at(listener->second).asleep_until > agenda_.now();
  const Cut* cut = cut_between(caller.host, host, agenda_.now());
  const bool is_rejected = cut && cut->rejects;
  const bool is_silent = !is_rejected && (!is_passable(caller.host, host) || is_asleep);
  if (is_silent && agenda_.now() < end) {
    return agenda_.after(1s, [=, this] { try_call(agent, id, host, port, end, answered); });
  }
  if (is_silent || is_rejected || listener == listeners_.end()) {
    return deliver_(agent, [=, &caller]() -> std::optional<Event> {
      if (caller.ends.erase(id) == 0) return std::nullopt;
      return Unanswered{id, !is_silent};
    });
  }
  const auto connection =
      std::make_shared<Connection>(Connection{{agent, listener->second}, {id, number_connection()}});
  caller.ends[id] = {connection, 0};
  agents_.at(listener->second).ends[connection->ids[1]] = {connection, 1};
  deliver_(agent, [=, event = answered(route(caller.host, host, port))]() -> std::optional<Event> {
    return connection->is_open[0] ? std::optional(event) : std::nullopt;
  });
}

void Network::transmit(const End& from, Arrival arrival) {
  Connection& connection = *from.connection;
  const int receiver = connection.agents.at(1 - from.side);
  const int source = agents_.at(connection.agents.at(from.side)).host, target = agents_.at(receiver).host;
  Time time = agenda_.now() + (source == target ? 0ms : agenda_.below(latency_));
  while (const Cut* cut = cut_between(source, target, time)) {
    if (cut->rejects) {
      // The sender hears of it at once, and the other end when it can get a packet through.
      connection.is_broken = connection.ends_in_reset = true;
      agenda_.at(time, [this, from] { deliver_(from.connection->agents.at(from.side), closing(from)); });
      arrival = closing({from.connection, 1 - from.side});
    }
    if (cut->end > origin + 2h) return;
    time = cut->end + agenda_.below(std::chrono::floor<Duration>(cut->end - time));
  }
  Time& last = connection.last_arrival.at(from.side);
  last = std::max(last, time);
  agenda_.at(last,
             [this, receiver, arrival = std::move(arrival)]() mutable { deliver_(receiver, std::move(arrival)); });
}

void Network::send(int agent, ConnectionId id, Message message) {
  const auto& ends = agents_.at(agent).ends;
  const auto found = ends.find(id);
  if (found == ends.end()) return;
  require(found->second.connection != nullptr, "nothing is sent on a call that has not been answered");
  ++messages_;
  const auto& [connection, side] = found->second;
  ++connection->messages;
  transmit(found->second,
           [this, connection, far = 1 - side, message = std::move(message)]() mutable -> std::optional<Event> {
             if (!connection->is_open.at(far) || connection->is_broken) return std::nullopt;
             const auto host = [&](int end) { return agents_.at(connection->agents.at(end)).host; };
             return Received{connection->ids.at(far), std::move(message), route(host(far), host(1 - far), 0)};
           });
}

Network::Arrival Network::closing(const End& end) {
  return [this, connection = end.connection, side = end.side]() -> std::optional<Event> {
    if (!std::exchange(connection->is_open.at(side), false)) return std::nullopt;
    agents_.at(connection->agents.at(side)).ends.erase(connection->ids.at(side));
    return Closed{connection->ids.at(side), "closed",
                  connection->ends_in_reset ? Closed::Kind::reset
                  : connection->is_broken   ? Closed::Kind::broken
                                            : Closed::Kind::by_peer};
  };
}

void Network::close_far_end(const End& from) { transmit(from, closing({from.connection, 1 - from.side})); }

void Network::hang_up(int agent, ConnectionId id) {
  const auto node = agents_.at(agent).ends.extract(id);
  if (!node || !node.mapped().connection) return;
  node.mapped().connection->is_open.at(node.mapped().side) = false;
  close_far_end(node.mapped());
}

void Network::reset_connections(int agent) {
  if (!agents_.contains(agent)) return;
  for (const auto& [_, end] : agents_.at(agent).ends) {
    if (!end.connection || end.connection->agents[0] == end.connection->agents[1]) continue;
    end.connection->is_broken = true;
    close_far_end(end);
    close_far_end({end.connection, 1 - end.side});
  }
}

void Network::exchange(int agent, Exchange request) {
  agenda_.after(agenda_.below(latency_), [this, agent, request = std::move(request)] {
    const int host = agents_.at(agent).host;
    Exchanged answer{.own_addresses = address_of(host)};
    if (!cut_between(host, registry, agenda_.now())) {
      if (agenda_.now() > written_ + entry_lifetime_) entry_.reset();
      answer.replaced = request.proposal && request.version == (entry_ ? version_ : 0);
      if (answer.replaced) {
        entry_ = request.proposal;
        written_ = agenda_.now();
        ++version_;
      }
      answer.cluster_state = entry_;
      answer.version = entry_ ? version_ : 0;
    }
    if (!is_passable(host, registry)) answer = {.error = "the registry does not answer"};
    agenda_.after(answer.error.empty() ? agenda_.below(latency_) : 10 * latency_,
                  [this, agent, answer] { deliver_(agent, [answer] { return answer; }); });
  });
}

}  // namespace simulation
