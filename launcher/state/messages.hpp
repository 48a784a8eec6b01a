// What the agents of one generation say to each other about the state that they keep, on connections of their own.
//
// A commit consists of parts: one for each rank, and perhaps a shared one with what is equal on all ranks. Every node
// has the shared part, its own ranks' parts, and copies of those of the node before it.
#pragma once

#include <boost/describe/class.hpp>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace idistrun::state {

inline constexpr std::int64_t shared_part = -1;  // the others are numbered as their ranks

// A later commit has a higher one, also across runs.
struct CommitId {
  std::int64_t epoch = 0;  // of its generation
  std::int64_t number = 0;

  auto operator<=>(const CommitId&) const = default;
};

struct CommitFacts {
  std::string name;  // of the state: its program, a '#', and what tells that program's states apart
  CommitId id;
  std::int64_t step = 0;
  std::int64_t world_size = 0;
  bool has_shared_part = false;
  std::int64_t origin = 0;  // the epoch in which its training began from nothing
};

struct Holding {
  CommitFacts commit;
  bool is_counted = false;  // as far as this node has heard
  bool is_on_disk = false;
  std::vector<std::int64_t> parts;
};

struct Address {
  std::string host;
  int port = 0;
};

// The first message on every connection.
struct Greeting {
  std::string token;
};

// To node 0.
struct Inventory {
  std::int64_t node = 0;
  Address address;
  std::vector<Holding> holdings;
  bool is_newcomer = false;  // so it cannot know of earlier commits
};

// What the generation goes on from.
struct Choice {
  CommitFacts commit;
  bool is_lost = false;
  bool is_from_disk = false;
  std::int64_t lost_step = -1;   // of a later commit that had counted, and is no longer whole
  std::int64_t other_step = -1;  // of a commit with another origin
  std::vector<std::int64_t> shared_holders;
  std::vector<std::int64_t> holders;  // by rank
};

// From node 0, once it has every Inventory.
struct Plan {
  std::int64_t epoch = 0;
  std::vector<Address> nodes;
  std::vector<Choice> choices;
  bool has_only_newcomers = false;
};

// To node 0, once all of a node's ranks have made a commit and the next node has their copies.
struct Vote {
  std::string name;
  std::int64_t number = 0;
  std::int64_t fingerprint = 0;  // of the shared part
  bool differs = false;          // that is not the same on all ranks
  std::string error;
};

// From node 0: all votes in one. The commit counts unless it differs or has an error.
struct Verdict {
  Vote votes;
};

// No further commit can count.
struct Gone {
  std::string who;
};

// The part's bytes follow this and Got.
struct Put {
  CommitFacts commit;
  std::int64_t part = 0;
  std::int64_t size = 0;
};

struct Stored {
  std::string name;
  std::string error;
};

struct Get {
  CommitFacts commit;
  std::int64_t part = 0;
};

struct Got {
  std::int64_t size = 0;
  std::string error;
};

using Message = std::variant<Greeting, Inventory, Plan, Vote, Verdict, Gone, Put, Stored, Get, Got>;

#define IDIST_STATE_FIELDS(Type, ...)            \
  BOOST_DESCRIBE_STRUCT(Type, (), (__VA_ARGS__)) \
  constexpr std::string_view type_name(const Type* /*tag*/) { return #Type; }

// The names of these two are also those in a folder's about.json.
IDIST_STATE_FIELDS(CommitId, epoch, number)
IDIST_STATE_FIELDS(CommitFacts, name, id, step, world_size, has_shared_part, origin)
IDIST_STATE_FIELDS(Holding, commit, is_counted, is_on_disk, parts)
IDIST_STATE_FIELDS(Address, host, port)
IDIST_STATE_FIELDS(Greeting, token)
IDIST_STATE_FIELDS(Inventory, node, address, holdings, is_newcomer)
IDIST_STATE_FIELDS(Choice, commit, is_lost, is_from_disk, lost_step, other_step, shared_holders, holders)
IDIST_STATE_FIELDS(Plan, epoch, nodes, choices, has_only_newcomers)
IDIST_STATE_FIELDS(Vote, name, number, fingerprint, differs, error)
IDIST_STATE_FIELDS(Verdict, votes)
IDIST_STATE_FIELDS(Gone, who)
IDIST_STATE_FIELDS(Put, commit, part, size)
IDIST_STATE_FIELDS(Stored, name, error)
IDIST_STATE_FIELDS(Get, commit, part)
IDIST_STATE_FIELDS(Got, size, error)

#undef IDIST_STATE_FIELDS

}  // namespace idistrun::state
