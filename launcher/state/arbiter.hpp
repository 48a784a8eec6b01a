// Node 0's decisions in one generation: which commits it goes on from, and which new ones count. It has no effects.
//
// Only a commit that some node knows to have counted is chosen. All its parts and copies were complete by then, and a
// node lets go of the one before only when it has heard that. So whichever one node is lost, the newest such is whole.
#pragma once

#include <map>
#include <optional>

#include "launcher/state/messages.hpp"

namespace idistrun::state {

// One for each state that has had a commit. `inventories` are by node.
std::vector<Choice> choose_commits(const std::vector<Inventory>& inventories);

// Makes `sum` stand for one more vote.
void add_vote(std::optional<Vote>& sum, const Vote& vote);

class Arbiter {
 public:
  // `now` makes the epoch differ from that of any generation which the nodes have not heard of.
  Arbiter(int nodes, std::int64_t now) : inventories_(nodes), epoch_(now) {}

  // Returns what to tell all nodes.
  std::optional<Message> hear(const Message& message);

 private:
  struct Ballot {
    std::optional<Vote> sum;
    std::size_t votes = 0;
  };

  std::optional<Message> take(const Inventory& inventory);

  std::vector<Inventory> inventories_;
  std::size_t heard_ = 0;
  std::int64_t epoch_;
  std::map<std::string, Ballot> ballots_;
  bool is_over_ = false;
};

}  // namespace idistrun::state
