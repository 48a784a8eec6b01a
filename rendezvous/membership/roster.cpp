#include "rendezvous/membership/roster.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

namespace idistrun::membership {
namespace {

constexpr std::size_t names_shown = 8;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::string_view take_number(std::string_view& text) {
  std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size()));
  return digits;
}

bool claims_rank(const Hello& hello) { return hello.node_rank != unstated && hello.insists; }

std::string node_count(const Hello& hello) {
  if (hello.min_nodes == hello.max_nodes) return std::to_string(hello.max_nodes);
  return fmt::format("{}:{}", hello.min_nodes, hello.max_nodes);
}

std::string run_id(const Hello& hello) {
  return hello.run_id.empty() ? "no --rdzv-id" : fmt::format("--rdzv-id '{}'", hello.run_id);
}

std::string some_of(std::vector<std::string> names) {
  if (names.size() > names_shown) {
    names.resize(names_shown);
    names.emplace_back("...");
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

}  // namespace

bool natural_less(std::string_view left, std::string_view right) {
  while (!left.empty() && !right.empty()) {
    if (is_digit(left.front()) && is_digit(right.front())) {
      const auto a = take_number(left), b = take_number(right);
      if (a != b) return std::pair(a.size(), a) < std::pair(b.size(), b);
    } else if (left.front() != right.front()) {
      return left.front() < right.front();
    } else {
      left.remove_prefix(1);
      right.remove_prefix(1);
    }
  }
  return left.empty() && !right.empty();
}

Roster::Roster(const Hello& own) { add(local_peer, {own, {}}); }

std::optional<std::string> Roster::objection(const Hello& hello) const {
  const Hello& own = terms();
  if (hello.run_id != own.run_id) {
    return fmt::format("{} has {}, but the job on {} has {}; give each job its own port, and its nodes one id",
                       hello.host, run_id(hello), own.host, run_id(own));
  }
  if (hello.min_nodes != own.min_nodes || hello.max_nodes != own.max_nodes) {
    return fmt::format("{} has --nnodes {}, but {} has --nnodes {}; give every node the same", hello.host,
                       node_count(hello), own.host, node_count(own));
  }
  if (const auto role = roles_.find(hello.role);
      own.run_id.empty() && role != roles_.end() && role->second.program != hello.program) {
    return fmt::format("{} runs '{}', but {} runs '{}'; if that is one job, give its nodes the same --rdzv-id",
                       hello.host, hello.program, role->second.host, role->second.program);
  }
  if (claims_rank(hello) && claims_.contains(hello.node_rank)) {
    return fmt::format("{} has --node-rank {}, but {} already has --node-rank {}; give each node its own, or none",
                       hello.host, hello.node_rank, nodes_.at(claims_.at(hello.node_rank)).hello.host, hello.node_rank);
  }
  if (hello.workers > world_size_limit - workers_) {
    return fmt::format("{} would take the job past the limit of {} workers", hello.host, world_size_limit);
  }
  return std::nullopt;
}

void Roster::add(PeerId peer, const Node& node) {
  const Hello& hello = node.hello;
  nodes_.emplace(peer, node);
  if (claims_rank(hello)) claims_.emplace(hello.node_rank, peer);
  ++roles_.try_emplace(hello.role, Role{hello.program, hello.host}).first->second.nodes;
  workers_ += hello.workers;
}

void Roster::remove(PeerId peer) {
  const Hello& hello = nodes_.at(peer).hello;
  if (claims_rank(hello)) claims_.erase(hello.node_rank);
  if (--roles_.at(hello.role).nodes == 0) roles_.erase(hello.role);
  workers_ -= hello.workers;
  nodes_.erase(peer);
}

std::string Roster::status() const {
  std::vector<std::string> hosts;
  for (auto node = nodes_.begin(); node != nodes_.end() && hosts.size() <= names_shown; ++node) {
    hosts.push_back(node->second.hello.host);
  }
  const int wanted = terms().max_nodes;
  std::string text = fmt::format("{} of {} nodes joined ({})", size(), wanted, some_of(hosts));
  if (claims_.size() < nodes_.size()) return text + fmt::format("; missing: {} more", wanted - size());

  std::vector<std::string> missing;
  for (int rank = 0; rank < wanted && missing.size() <= names_shown; ++rank) {
    if (!claims_.contains(rank)) missing.push_back(std::to_string(rank));
  }
  return text + fmt::format("; missing: node rank{} {}", missing.size() == 1 ? "" : "s", some_of(missing));
}

std::vector<PeerId> Roster::in_rank_order() const {
  std::vector<PeerId> rest;
  for (const auto& [peer, node] : nodes_) {
    if (!claims_rank(node.hello)) rest.push_back(peer);
  }
  std::ranges::stable_sort(rest, [&](PeerId left, PeerId right) {
    const Hello &a = nodes_.at(left).hello, &b = nodes_.at(right).hello;
    const auto key_a = std::tuple(left != local_peer, a.scheduler_order == unstated, a.scheduler_order);
    const auto key_b = std::tuple(right != local_peer, b.scheduler_order == unstated, b.scheduler_order);
    return key_a != key_b ? key_a < key_b : natural_less(a.host, b.host);
  });

  std::map<int, PeerId> slots = claims_;
  std::vector<PeerId> unplaced;
  for (const PeerId peer : rest) {
    const int wish = nodes_.at(peer).hello.node_rank;
    if (wish == unstated || !slots.emplace(wish, peer).second) unplaced.push_back(peer);
  }
  int slot = 0;
  for (const PeerId peer : unplaced) {
    while (!slots.emplace(slot, peer).second) ++slot;
  }

  // A job that starts below its largest size can have gaps, which close here.
  std::vector<PeerId> order;
  order.reserve(slots.size());
  for (const auto& [_, peer] : slots) order.push_back(peer);
  return order;
}

std::vector<Roster::Assignment> Roster::assign() const {
  std::vector<Assignment> assignments;
  std::map<std::string, int> role_sizes;
  Start shared{.node_count = size(), .world_size = 0};
  for (const PeerId peer : in_rank_order()) {
    const auto& [hello, route] = nodes_.at(peer);
    const Place place{hello.host, static_cast<int>(assignments.size()), shared.world_size, hello.workers};
    assignments.push_back({peer, {.role_first_rank = role_sizes[hello.role], .place = place}});
    role_sizes[hello.role] += hello.workers;
    shared.world_size += hello.workers;
    if (shared.layout.empty() || shared.layout.back().workers != hello.workers)
      shared.layout.push_back({0, hello.workers});
    ++shared.layout.back().nodes;
    if (peer == local_peer) shared.coordinator = place;
    if (shared.coordinator_address.empty()) shared.coordinator_address = route.coordinator_address;
    if (place.node_rank == 0) {
      shared.first_node_address = hello.advertised_address.empty() ? route.node_address : hello.advertised_address;
    }
  }
  for (auto& [peer, start] : assignments) {
    shared.place = start.place;
    shared.role_first_rank = start.role_first_rank;
    shared.role_size = role_sizes.at(nodes_.at(peer).hello.role);
    start = shared;
  }
  return assignments;
}

}  // namespace idistrun::membership
