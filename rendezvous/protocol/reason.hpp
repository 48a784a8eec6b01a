// Why a generation or a job ended, or what a node waits for, as values. wording.hpp turns them into English.
// Registries store a Reason, with the numbers of its kinds, so new kinds go last.
#pragma once

#include <string>
#include <vector>

#include "rendezvous/protocol/basics.hpp"

namespace idistrun::membership {

// How a session between a node and its coordinator ended. "It" is the other end.
struct Disconnect {
  enum class Kind {
    broken,  // `error` is the network's own account
    silent,
    port_refuses,
    unanswered,
    // Of a member.
    launcher_ended,
    gave_up,
    // Of a coordinator.
    left,
    stepped_down,
    dismissed_us,
    voted_out,
    election_called,
    cut_off,
    quorum_lost,
    registry_unreachable,
    replaced_in_registry,
  };

  Kind kind = Kind::port_refuses;
  std::string error;
  Duration silence{};

  bool operator==(const Disconnect&) const = default;
};

struct Reason {
  enum class Kind {
    none,
    other,  // only `text` is known
    worker_failed,
    hang,
    could_not_start,
    node_lost,
    coordinator_lost,      // as a member sees it
    coordinator_replaced,  // as its successor does
    node_silent,           // and not yet given up
    stepped_down,          // this node, as coordinator
    node_left,
    nodes_joined,
    entry_lost,  // from the registry
    interrupted,
    time_limit,
    paused,
    straggler,
  };

  Kind kind = Kind::none;
  std::string host;
  int rank = unstated;
  int exit_code = 0;
  int signal = 0;
  Duration stall{};  // how long a hang or a silence had lasted
  Disconnect disconnect;
  int more_nodes = 0;             // that joined with `host`
  bool is_node_replaced = false;  // by a spare, since it has failed before
  std::string text;               // of a failure or a hang: the diagnosis, which quotes the workers

  explicit operator bool() const { return kind != Kind::none; }
  bool operator==(const Reason&) const = default;
};

inline Reason lost(Reason::Kind kind, const std::string& host, const Disconnect& how) {
  return {.kind = kind, .host = host, .stall = how.silence, .disconnect = how};
}

// How far the nodes are with gathering for a generation. Its lists hold the first few only.
struct JoinStatus {
  static constexpr std::size_t names_shown = 8;

  Bounds bounds;
  int nodes = 0;
  int workers = 0;
  std::vector<std::string> hosts;
  std::vector<int> missing_node_ranks;  // empty unless every node states its own
  int stale_node_rank = unstated;       // of the last generation, whose workers may still run
  std::string running_on;               // a host that has this job running already
};

}  // namespace idistrun::membership
