// Who may join the job, who takes part in a generation, and which ranks each node gets.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rendezvous/session/server_sessions.hpp"

namespace idistrun::membership {

// Orders runs of digits by their value: n7 before n66.
bool natural_less(std::string_view left, std::string_view right);

class Roster {
 public:
  enum class State {
    busy,  // with workers that an earlier coordinator started
    ready,
    benched,  // takes part only if the job is too small without it
    leaving,
  };
  struct Node {
    Hello hello;
    Route route;
    LastGeneration last_generation;
    State state = State::busy;
    int failures = 0;
  };
  struct Size {
    int nodes = 0;
    int workers = 0;
  };

  // The coordinator's own node sets the terms.
  explicit Roster(Hello own);

  // Why it is a node of another job.
  std::optional<std::string> contradiction(const Hello& hello) const;
  std::optional<std::string> objection(const Hello& hello, bool has_begun) const;
  void add(PeerId peer, const Hello& hello, const Route& route);
  void remove(PeerId peer);
  void set(PeerId peer, State state);
  void note_generation(PeerId peer, LastGeneration last) { nodes_.at(peer).last_generation = last; }
  // Returns how often the node has now been to blame.
  int blame(PeerId peer) { return ++nodes_.at(peer).failures; }

  const std::map<PeerId, Node>& nodes() const { return nodes_; }
  const std::string& host(PeerId peer) const { return nodes_.at(peer).hello.host; }
  Contact contact(PeerId peer) const;
  JoinStatus status() const;

  // These three take constant time.
  Size available() const { return available_; }
  bool suffices(Size size) const;
  bool is_full() const;

  // Those of the last generation first, then the spares that have waited longest.
  std::vector<PeerId> choose(std::optional<PeerId> without = std::nullopt) const;
  Size size_of(const std::vector<PeerId>& peers) const;
  bool can_spare(PeerId peer) const;
  // Without the fields that the coordinator keeps.
  std::map<PeerId, Start> assign(const std::vector<PeerId>& peers) const;

 private:
  struct Role {
    std::string program;
    std::string host;
    int nodes = 0;
  };

  const Bounds& bounds() const { return terms_.bounds; }
  std::optional<std::string> other_terms(const Hello& hello) const;
  std::optional<std::string> other_program(const Hello& hello) const;
  std::vector<PeerId> in_rank_order(const std::vector<PeerId>& peers) const;

  Hello terms_;
  std::map<PeerId, Node> nodes_;
  std::multimap<int, PeerId> claims_;
  std::map<std::string, Role> roles_;
  int workers_ = 0;
  Size available_;
  std::string public_address_;  // of this machine, once another has reached it
};

}  // namespace idistrun::membership
