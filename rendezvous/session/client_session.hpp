// A member's session with one coordinator. It outlives any one connection, and holds the lease on which the workers
// run.
#pragma once

#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "rendezvous/consensus/consensus.hpp"
#include "rendezvous/session/backlog.hpp"

namespace idistrun::membership {

class ClientSession {
 public:
  struct Loss {
    Disconnect how;
    bool is_refusal = false;
    bool is_mismatch = false;
  };

  // `hello` is asked for when the connection is up.
  ClientSession(Context& context, Consensus& consensus, Contact coordinator, std::function<Hello()> hello);
  ClientSession(Context& context, Consensus& consensus, const Found& found, std::function<Hello()> hello);

  bool owns(ConnectionId connection) const { return connection == connection_ || calls_.contains(connection); }
  void on(const Answered& event);
  void on(const Unanswered& event);
  void on(const Closed& event);
  void on(const Received& event);
  void tick();
  Time deadline() const;

  void send(const Message& message);
  // The user wants out at once, and should not have to sit through the timeout.
  void hurry();
  void end(const Goodbye& goodbye);

  // What the coordinator has said. In an elastic job, Start is held back while the lease has run out by the clock,
  // since an agent that wakes from a pause would else start a generation that is long over.
  std::vector<Message> take_messages();
  const std::optional<Loss>& loss() const { return loss_; }

  bool is_welcome() const { return is_welcome_; }
  bool is_in_doubt() const { return context_.now >= heard_ + context_.timing.doubt(); }
  // By the clock. The session outlasts it only if this agent was suspended.
  bool is_lease_over() const { return context_.now >= lease_start_ + context_.timing.lease(); }
  bool is_local() const { return coordinator_.id == context_.id(); }
  Time lease_start() const { return lease_start_; }
  const Contact& coordinator() const { return coordinator_; }
  Contact coordinator_for_others() const;
  Route route_for(const Start& start) const;

 private:
  bool beats() const { return !is_local() || context_.is_elastic(); }
  Time expiry() const;
  void hear(const Welcome& message);
  void hear(const Pong& message);
  void ping();
  void hang_up_others();

  Context& context_;
  Consensus& consensus_;
  Contact coordinator_;
  std::function<Hello()> hello_;
  Route route_;
  int found_port_ = 0;  // which may be forwarded to the coordinator's

  std::optional<ConnectionId> connection_;
  std::set<ConnectionId> calls_;
  std::vector<ConnectionId> old_connections_;  // open until the new one is welcome, lest their end be taken for ours
  bool has_spoken_ = false;
  bool is_welcome_ = false;
  bool is_connection_welcome_ = false;
  int attempt_ = 0;
  Backlog backlog_;
  std::vector<Message> messages_;

  bool is_leased_ = true;
  Time lease_start_ = context_.now;
  Time heard_ = context_.now;
  Time next_beat_ = context_.now;
  Time hurry_end_ = never;
  ClockReading echo_{};
  bool is_reported_ = false;
  Disconnect broke_;
  std::optional<Loss> loss_;
};

}  // namespace idistrun::membership
