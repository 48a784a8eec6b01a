// What the agents of one generation say to each other. Membership only routes it, and a broken connection may lose it.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "rendezvous/protocol/evidence.hpp"
#include "rendezvous/protocol/rank_state.hpp"
#include "rendezvous/protocol/reason.hpp"

namespace idistrun::membership {

// What a survey wants to know beyond each rank's state.
struct SurveyScope {
  bool usage = false;  // CPU, memory and arrivals
  bool all_stacks = false;
  std::set<int> stacks;  // of these ranks
};

struct SurveyRequest {
  int round = 0;
  SurveyScope scope;
};

// A node with many ranks may need several.
struct SurveyResponse {
  int round = 0;
  std::int64_t heard_at = 0;  // the request, in microseconds since the epoch
  std::int64_t sent_at = 0;
  std::vector<RankState> ranks;
};

// Tells node 0 that ranks have waited too long. In seconds, with the sender's limits, of which 0 is never.
struct Stalled {
  double warn = 0;
  double timeout = 0;
  double waited = 0;
};

struct HangWarning {
  Reason reason;
};

// The receiver is to fail its workers with this.
struct HangTimeout {
  Finding culprit;
};

// Tells node 0 that the sender's ranks spend much of their time in calls, as they would with a straggler.
struct MuchWaiting {};

// Asks the coordinator, which does not pass it on, to give the place of this rank's node to a spare.
struct SwapRequest {
  Reason reason;
};

// Tells node 0 that a worker has ended, and that the others run on.
struct Departure {
  bool has_failed = false;  // for the lack of a peer
};

// The receiver's workers will be stopped soon, and the stacks of those that make no calls may then be needed.
struct LookAtIdleRanks {};

// Tells node 0 that this rank has raised, and waits for a post-mortem prompt.
struct PostMortemRequest {
  int rank = 0;
};

// This rank has the generation's one prompt. All others are held until it is over.
struct PostMortemTurn {
  int rank = 0;
  bool is_over = false;
};

// Asks node 0 for a StateCall.
struct StateRequest {};

// Where the nodes meet to keep the workers' state, and what they must show there and at each other's ports.
struct StateCall {
  std::string address;
  int port = 0;
  std::string token;
};

// Asks the node that serves the store for its StoreLocation.
struct StoreRequest {
  std::string address;       // from which the sender's workers will call
  std::string host;          // at which they can be called: a name or an IPv4 address
  bool needs_hosts = false;  // of all nodes, so the answer must wait until all have asked
};

struct StoreLocation {
  int port = 0;
  std::string address;
  std::string stated_address;  // --local-addr
  std::string host;
  int jax_port = 0;
  std::string session;
  std::vector<std::string> hosts;  // by node rank, if they were asked for
};

// Asks whose these connections to the store are.
struct OwnerRequest {
  struct Item {
    std::uint64_t ticket = 0;
    std::string from_address;
    int from_port = 0;
    std::string to_address;
    int to_port = 0;
  };
  std::vector<Item> items;
};

struct OwnerResponse {
  enum class Owner { this_user, another_user, another_machine };
  struct Item {
    std::uint64_t ticket = 0;
    Owner owner = Owner::another_machine;
  };
  std::vector<Item> items;
};

struct Note {
  using Body = std::variant<SurveyRequest, SurveyResponse, Stalled, HangWarning, HangTimeout, StoreRequest,
                            StoreLocation, OwnerRequest, OwnerResponse, Departure, LookAtIdleRanks, PostMortemRequest,
                            PostMortemTurn, StateRequest, StateCall, MuchWaiting, SwapRequest>;
  static constexpr int everyone = -1;

  int to = everyone;  // a node rank
  Body body;
  int from = 0;  // membership fills in this and the generation
  int generation = 0;
};

}  // namespace idistrun::membership
