// TCP between simulated agents, and a registry. Each agent is on one host, and host N is called "nN".
#pragma once

#include <array>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "rendezvous/protocol/effects.hpp"
#include "tests/scenarios/agenda.hpp"

namespace simulation {

inline constexpr int job_port = 1000;

class Network {
 public:
  static constexpr int anywhere = -1;
  static constexpr int registry = -2;

  // `deliver` is to call its second argument when the agent is awake, and to give it the event if there is one.
  using Arrival = std::function<std::optional<Event>()>;
  Network(Agenda& agenda, Duration latency, Duration entry_lifetime, std::function<void(int agent, Arrival)> deliver);

  // Returns its peer_port.
  int attach(int agent, int host);
  bool take_job_port(int agent);
  void leave_job_port(int agent);
  // Its ports refuse calls from now on, and its connections are closed.
  void detach(int agent);
  // The same, but a connection on which bytes may lie unread is reset.
  void kill(int agent);
  // It answers no calls until then.
  void suspend(int agent, Time until) { agents_.at(agent).asleep_until = until; }

  // Drops packets from one host to another. TCP delivers them later, and may back off for as long again.
  void cut(int from, int to, Time begin, Time end) { cuts_.push_back({from, to, begin, end}); }
  // A firewall, which answers each packet from one host to another with a reset.
  void reject(int from, int to, Time begin, Time end) { cuts_.push_back({from, to, begin, end, true}); }
  void reset_connections(int agent);

  void call(int agent, ConnectionId id, const Contact& contact, const std::function<Event(const Route&)>& answered);
  ConnectionId number_connection() { return last_connection_ += 2; }
  void send(int agent, ConnectionId id, Message message);
  void hang_up(int agent, ConnectionId id);
  void exchange(int agent, Exchange request);
  void erase_entry() { entry_.reset(); }

  long messages() const { return messages_; }

 private:
  struct Connection {
    std::array<int, 2> agents{};
    std::array<ConnectionId, 2> ids{};
    std::array<bool, 2> is_open{true, true};
    std::array<Time, 2> last_arrival{};
    bool is_broken = false;
    bool ends_in_reset = false;
    int messages = 0;
  };
  struct End {
    std::shared_ptr<Connection> connection;  // null while calling
    int side = 0;
  };
  struct Agent {
    int host = 0;
    bool is_up = false;
    Time asleep_until;
    std::map<ConnectionId, End> ends;
  };
  struct Cut {
    int from;
    int to;
    Time begin;
    Time end;
    bool rejects = false;
  };

  const Cut* cut_between(int from, int to, Time time) const;
  bool is_passable(int one, int other) const;
  Route route(int from, int to, int port) const;
  void try_call(int agent, ConnectionId id, int host, int port, Time end,
                const std::function<Event(const Route&)>& answered);
  void transmit(const End& from, Arrival arrival);
  void close_far_end(const End& from);
  Arrival closing(const End& end);

  Agenda& agenda_;
  Duration latency_;
  Duration entry_lifetime_;
  std::function<void(int, Arrival)> deliver_;
  std::map<int, Agent> agents_;
  std::map<std::pair<int, int>, int> listeners_;  // by host and port
  std::vector<Cut> cuts_;
  ConnectionId last_connection_ = 1;
  long messages_ = 0;

  std::optional<ClusterState> entry_;
  std::int64_t version_ = 0;
  Time written_;
};

}  // namespace simulation
