// What members and the coordinator say to each other. No message grows with the number of like nodes.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace idistrun::membership {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::milliseconds;

// One connection to the coordinator. Never reused.
using PeerId = std::uint64_t;
inline constexpr PeerId local_peer = 0;  // the member in the coordinator's own process

inline constexpr int unstated = -1;

struct Hello {
  int min_nodes = 1;
  int max_nodes = 1;
  std::string run_id;  // empty if the user gave none
  std::string role;
  std::string program;
  std::string host;
  int workers = 1;
  int node_rank = unstated;
  bool insists = true;  // if not, node_rank is a wish that yields to an earlier claim
  int scheduler_order = unstated;
  std::string advertised_address;
};

struct Heartbeat {};

// A worker failed. It is not `certain` to be the cause if all that it shows is a broken connection.
struct Failed {
  int generation = 0;
  bool certain = true;
};

// Every process of the generation is gone from the sender's node. Only the judge can read `evidence`.
struct Done {
  int generation = 0;
  std::string evidence;
};

// A request from outside to end the job. SIGKILL means "without the grace time".
struct Interrupt {
  int signal = 0;
  bool delivered = false;  // the scheduler has signalled every worker itself
  bool time_limit = false;
};

// A signal for every worker, after which the job goes on.
struct Notify {
  int signal = 0;
};

// Text from one agent of a generation to another, which membership does not read. A broken line may lose it.
struct Note {
  static constexpr int everyone = -1;
  static constexpr std::size_t size_limit = std::size_t{256} << 10;

  int to = everyone;  // a node rank
  std::string text;
  int from = 0;  // membership fills in this and the generation
  int generation = 0;
};

using ToCoordinator = std::variant<Hello, Heartbeat, Failed, Done, Interrupt, Notify, Note>;

struct Waiting {
  std::string status;
};

// A node's part of a generation.
struct Place {
  std::string host;
  int node_rank = 0;
  int first_rank = 0;
  int workers = 0;
};

// Consecutive nodes with as many workers each.
struct Run {
  int nodes = 0;
  int workers = 0;
};

struct Start {
  int generation = 0;
  int restarts = 0;
  int max_restarts = 0;
  int node_count = 1;
  int world_size = 1;
  int role_first_rank = 0;
  int role_size = 1;
  std::vector<Run> layout;
  Place place;
  Place coordinator;
  bool serves_store = true;         // otherwise rank 0 does
  std::string coordinator_address;  // where other machines reached it; empty if all nodes share one machine
  std::string first_node_address;   // empty if node 0 is on the coordinator's machine
  std::string reason;               // why the last generation ended
};

struct Stop {
  int generation = 0;
  int signal = 0;
  bool delivered = false;
};

// The last word to a node: the job's result, or the reason why the node may not join.
struct Finish {
  int code = 0;
  std::string verdict;
  std::string details;  // the judge's, for programs
};

using ToMember = std::variant<Waiting, Heartbeat, Start, Stop, Notify, Finish, Note>;

// An action of both state machines: tell the user.
struct Warn {
  std::string text;
};

}  // namespace idistrun::membership
