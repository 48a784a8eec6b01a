// Which members of a group share a node. Nodes are numbered in the order of their first members, who lead them.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

namespace idist::detail::shm {

class Topology {
 public:
  // `leaders` has, for each member, the first member on its node.
  explicit Topology(const std::vector<int>& leaders) : by_node_(leaders.size()), starts_(1) {
    for (const int leader : leaders) {
      const bool leads = leader == std::ssize(node_of_);
      node_of_.push_back(leads ? nodes() : node_of_[leader]);
      if (leads) starts_.push_back(0);
      local_of_.push_back(starts_[node_of_.back() + 1]++);
    }
    const auto [fewest, most] = std::ranges::minmax(std::span(starts_).subspan(1));
    smallest_node = fewest;
    largest_node = most;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (int member = 0; member < size(); ++member) by_node_[place_of(member)] = member;
  }

  int size() const { return static_cast<int>(by_node_.size()); }
  int nodes() const { return static_cast<int>(starts_.size()) - 1; }
  int node_of(int member) const { return node_of_[member]; }
  // Its number within its node.
  int local_of(int member) const { return local_of_[member]; }
  std::span<const int> members_of(int node) const {
    return std::span(by_node_).subspan(starts_[node], starts_[node + 1] - starts_[node]);
  }
  std::span<const int> neighbours_of(int member) const { return members_of(node_of(member)); }

  // How many members these have.
  int smallest_node;
  int largest_node;

 private:
  int place_of(int member) const { return starts_[node_of_[member]] + local_of_[member]; }

  std::vector<int> node_of_;
  std::vector<int> local_of_;
  std::vector<int> by_node_;
  std::vector<int> starts_;  // of each node in by_node_, and then the end
};

}  // namespace idist::detail::shm
