// Who may join the job, and which ranks each node gets.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rendezvous/membership/messages.hpp"

namespace idistrun::membership {

inline constexpr int world_size_limit = 1 << 20;

// Orders runs of digits by their value: n7 before n66.
bool natural_less(std::string_view left, std::string_view right);

// The two ends of a node's connection. Both are empty for a node on the coordinator's machine.
struct Route {
  std::string node_address;
  std::string coordinator_address;
};

class Roster {
 public:
  struct Node {
    Hello hello;
    Route route;
  };
  struct Assignment {
    PeerId peer;
    Start start;  // without the fields that change between generations
  };

  // The coordinator's own node sets the terms.
  explicit Roster(const Hello& own);

  std::optional<std::string> objection(const Hello& hello) const;
  void add(PeerId peer, const Node& node);
  void remove(PeerId peer);

  int size() const { return static_cast<int>(nodes_.size()); }
  const Hello& terms() const { return nodes_.at(local_peer).hello; }
  const std::map<PeerId, Node>& nodes() const { return nodes_; }

  // Such as "2 of 4 nodes joined (n1, n2); missing: node ranks 2, 3".
  std::string status() const;
  std::vector<Assignment> assign() const;

 private:
  struct Role {
    std::string program;
    std::string host;
    int nodes = 0;
  };

  std::vector<PeerId> in_rank_order() const;

  std::map<PeerId, Node> nodes_;
  std::map<int, PeerId> claims_;
  std::map<std::string, Role> roles_;
  int workers_ = 0;
};

}  // namespace idistrun::membership
