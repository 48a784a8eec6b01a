#include "rendezvous/membership/roster.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>
#include <utility>

namespace idistrun::membership {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::string_view take_number(std::string_view& text) {
  std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size()));
  return digits;
}

bool claims_rank(const Hello& hello) { return hello.node_rank != unstated && hello.insists; }

std::string node_count(const Bounds& bounds) {
  if (!bounds.is_elastic && bounds.min_nodes == bounds.max_nodes) return std::to_string(bounds.max_nodes);
  std::string nodes = fmt::format("{}:{}", bounds.min_nodes, bounds.max_nodes);
  if (bounds.min_workers == 1 && bounds.max_workers == world_size_limit) return nodes;
  return fmt::format("{} for {} to {} workers", nodes, bounds.min_workers, bounds.max_workers);
}

// Lowest for the nodes of the latest generation, in their order. Newcomers are last.
auto seniority(const LastGeneration& last_generation) {
  return std::pair(-last_generation.generation, last_generation.node_rank);
}

std::string run_id(const Hello& hello) {
  return hello.run_id.empty() ? "no --rdzv-id" : fmt::format("--rdzv-id '{}'", hello.run_id);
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

std::optional<std::string> Roster::contradiction(const Hello& hello) const {
  const auto text = other_terms(hello);
  return text ? text : other_program(hello);
}

std::optional<std::string> Roster::other_terms(const Hello& hello) const {
  const Hello& own = terms_;
  if (hello.run_id != own.run_id) {
    return fmt::format("{} has {}, but the job on {} has {}; give each job its own port, and its nodes one id",
                       hello.host, run_id(hello), own.host, run_id(own));
  }
  if (hello.bounds != own.bounds) {
    return fmt::format("{} has --nnodes {}, but {} has --nnodes {}; give every node the same", hello.host,
                       node_count(hello.bounds), own.host, node_count(own.bounds));
  }
  // Each node times by it how long the others' workers can outlive a break.
  if (own.bounds.is_elastic && hello.node_timeout != own.node_timeout) {
    return fmt::format(
        "{} has --node-timeout {}, but {} has --node-timeout {}; give every node of an elastic job the same",
        hello.host, static_cast<double>(hello.node_timeout.count()) / 1000, own.host,
        static_cast<double>(own.node_timeout.count()) / 1000);
  }
  return std::nullopt;
}

std::optional<std::string> Roster::other_program(const Hello& hello) const {
  const auto role = roles_.find(hello.role);
  if (terms_.run_id.empty() && role != roles_.end() && role->second.program != hello.program) {
    return fmt::format(
        "{} runs '{}', but {} runs '{}'; if that is one job, give its nodes the same --rdzv-id, or each its "
        "--node-rank",
        hello.host, hello.program, role->second.host, role->second.program);
  }
  return std::nullopt;
}

std::optional<std::string> Roster::objection(const Hello& hello, bool has_begun) const {
  if (auto text = other_terms(hello)) return text;
  // Whoever gives the nodes their ranks has laid out the job, and may well give each its own script.
  const bool is_laid_out = hello.node_rank != unstated || terms_.node_rank != unstated;
  if (auto text = is_laid_out ? std::nullopt : other_program(hello)) return text;
  // Later on it may be the successor of a node that is silent and not yet given up.
  if (claims_rank(hello) && claims_.contains(hello.node_rank) && !(has_begun && bounds().is_elastic)) {
    return fmt::format("{} has --node-rank {}, but {} already has --node-rank {}; give each node its own, or none",
                       hello.host, hello.node_rank, host(claims_.find(hello.node_rank)->second), hello.node_rank);
  }
  if (hello.workers > world_size_limit - workers_) {
    return fmt::format("{} would take the job past the limit of {} workers", hello.host, world_size_limit);
  }
  if (!bounds().is_elastic && (has_begun || std::ssize(nodes_) == bounds().max_nodes)) {
    return fmt::format("the job on {} has started with {} nodes, and has no room for {}; give another job another port",
                       terms_.host, bounds().max_nodes, hello.host);
  }
  if (hello.workers > bounds().max_workers) {
    return fmt::format("{} has {} workers, but the job takes at most {}", hello.host, hello.workers,
                       bounds().max_workers);
  }
  if (has_begun && !hello.can_run) return hello.host + " cannot run the program";
  return std::nullopt;
}

Roster::Roster(Hello own) : terms_(std::move(own)) { roles_[terms_.role] = {terms_.program, terms_.host, 1}; }

void Roster::add(PeerId peer, const Hello& hello, const Route& route) {
  nodes_[peer] = {hello, route, hello.last_generation};
  if (claims_rank(hello)) claims_.emplace(hello.node_rank, peer);
  ++roles_.try_emplace(hello.role, Role{hello.program, hello.host}).first->second.nodes;
  workers_ += hello.workers;
  if (public_address_.empty() && !route.is_near) public_address_ = route.own_address;
  set(peer, hello.is_working ? State::busy : State::ready);
}

void Roster::remove(PeerId peer) {
  set(peer, State::leaving);
  const Hello& hello = nodes_.at(peer).hello;
  const auto [first, last] = claims_.equal_range(hello.node_rank);
  if (const auto claim = std::find_if(first, last, [&](const auto& each) { return each.second == peer; });
      claim != last) {
    claims_.erase(claim);
  }
  if (--roles_.at(hello.role).nodes == 0) roles_.erase(hello.role);
  workers_ -= hello.workers;
  nodes_.erase(peer);
}

void Roster::set(PeerId peer, State state) {
  Node& node = nodes_.at(peer);
  const auto counts = [](State each) { return each == State::ready || each == State::benched ? 1 : 0; };
  const int change = counts(state) - counts(std::exchange(node.state, state));
  available_.nodes += change;
  available_.workers += change * node.hello.workers;
}

bool Roster::suffices(Size size) const {
  return size.nodes >= bounds().min_nodes && size.workers >= bounds().min_workers;
}

bool Roster::is_full() const {
  return available_.nodes >= bounds().max_nodes || available_.workers >= bounds().max_workers;
}

bool Roster::can_spare(PeerId peer) const {
  // TERM may come to all nodes at once, so the usual case must not go through them all.
  if (bounds().min_workers == 1 && bounds().max_workers == world_size_limit)
    return available_.nodes > bounds().min_nodes;
  return suffices(size_of(choose(peer)));
}

Roster::Size Roster::size_of(const std::vector<PeerId>& peers) const {
  Size size{.nodes = static_cast<int>(peers.size())};
  for (const PeerId peer : peers) size.workers += nodes_.at(peer).hello.workers;
  return size;
}

std::vector<PeerId> Roster::choose(std::optional<PeerId> without) const {
  std::vector<PeerId> peers;
  for (const auto& [peer, node] : nodes_) {
    if (peer != without && (node.state == State::ready || node.state == State::benched)) peers.push_back(peer);
  }
  std::ranges::stable_sort(peers, {}, [&](PeerId peer) {
    const Node& node = nodes_.at(peer);
    return std::pair(node.state == State::benched, seniority(node.last_generation));
  });
  std::vector<PeerId> chosen;
  Size size;
  for (const PeerId peer : peers) {
    const Node& node = nodes_.at(peer);
    if (size.nodes == bounds().max_nodes || (node.state == State::benched && suffices(size))) break;
    if (size.workers + node.hello.workers > bounds().max_workers) continue;
    chosen.push_back(peer);
    size = {size.nodes + 1, size.workers + node.hello.workers};
  }
  return chosen;
}

Contact Roster::contact(PeerId peer) const {
  const auto& node = nodes_.at(peer);
  return {node.hello.id, node.hello.host, node.route.is_near ? public_address_ : node.route.address,
          node.hello.peer_port};
}

JoinStatus Roster::status() const {
  JoinStatus status{bounds(), available_.nodes, available_.workers};
  // One more than are shown, which tells that there are more.
  const auto has_room = [](const auto& list) { return list.size() <= JoinStatus::names_shown; };
  for (auto node = nodes_.begin(); node != nodes_.end() && has_room(status.hosts); ++node) {
    if (node->second.state != State::leaving) status.hosts.push_back(node->second.hello.host);
  }
  if (claims_.size() < nodes_.size()) return status;
  for (int rank = 0; rank < bounds().max_nodes && has_room(status.missing_node_ranks); ++rank) {
    if (!claims_.contains(rank)) status.missing_node_ranks.push_back(rank);
  }
  return status;
}

std::vector<PeerId> Roster::in_rank_order(const std::vector<PeerId>& peers) const {
  std::map<int, PeerId> slots;
  std::vector<PeerId> rest;
  bool is_first = true;
  for (const PeerId peer : peers) {
    const Node& node = nodes_.at(peer);
    if (!claims_rank(node.hello) || !slots.emplace(node.hello.node_rank, peer).second) rest.push_back(peer);
    is_first = is_first && node.last_generation.generation == unstated;
  }
  const auto key = [&](PeerId peer) {
    const Node& node = nodes_.at(peer);
    const int order = node.hello.scheduler_order;
    return std::tuple(seniority(node.last_generation), peer != local_peer, order == unstated, order);
  };
  std::ranges::stable_sort(rest, [&](PeerId left, PeerId right) {
    return key(left) != key(right) ? key(left) < key(right) : natural_less(host(left), host(right));
  });

  std::vector<PeerId> unplaced;
  for (const PeerId peer : rest) {
    const int wish = is_first ? nodes_.at(peer).hello.node_rank : unstated;
    if (wish == unstated || !slots.emplace(wish, peer).second) unplaced.push_back(peer);
  }
  int slot = 0;
  for (const PeerId peer : unplaced) {
    while (!slots.emplace(slot, peer).second) ++slot;
  }

  // A job below its largest size can have gaps, which close here.
  std::vector<PeerId> order;
  order.reserve(slots.size());
  for (const auto& [_, peer] : slots) order.push_back(peer);
  return order;
}

std::map<PeerId, Start> Roster::assign(const std::vector<PeerId>& peers) const {
  std::map<PeerId, Start> starts;
  std::map<std::string, int> role_sizes;
  bool is_node_0_near = false;
  Start shared{.node_count = static_cast<int>(peers.size()),
               .world_size = 0,
               .coordinator = {terms_.host, unstated, 0, terms_.workers}};
  for (const PeerId peer : in_rank_order(peers)) {
    const Hello& hello = nodes_.at(peer).hello;
    const Route& route = nodes_.at(peer).route;
    const NodeAssignment place{hello.host, static_cast<int>(starts.size()), shared.world_size, hello.workers};
    starts[peer] = {.role_first_rank = role_sizes[hello.role], .place = place};
    role_sizes[hello.role] += hello.workers;
    shared.world_size += hello.workers;
    if (shared.layout.empty() || shared.layout.back().workers != hello.workers)
      shared.layout.push_back({0, hello.workers});
    ++shared.layout.back().nodes;
    if (peer == local_peer) shared.coordinator = place;
    if (shared.coordinator_address.empty() && !route.is_near) shared.coordinator_address = route.own_address;
    if (place.node_rank == 0) is_node_0_near = route.is_near;
  }
  if (is_node_0_near) shared.store_node = std::max(shared.coordinator.node_rank, 0);
  for (auto& [peer, start] : starts) {
    shared.place = start.place;
    shared.role_first_rank = start.role_first_rank;
    shared.role_size = role_sizes.at(nodes_.at(peer).hello.role);
    shared.seen_address = nodes_.at(peer).route.address;
    shared.reached_address = nodes_.at(peer).route.own_address;
    start = shared;
  }
  return starts;
}

}  // namespace idistrun::membership
