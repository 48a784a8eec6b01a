#include "tests/scenarios/simulator.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace simulation {
namespace {

constexpr Time origin;
constexpr auto end_of_time = origin + 2h;

void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(invariant);
}

Ruling judge(const Ending& ending) {
  if (!ending.lost.empty()) return {{rendezvous_failure_code, "lost " + ending.lost.front().place.host}};
  for (const char* kind : {"failed ", "victim ", "stopped "}) {
    for (const std::string& evidence : ending.evidence) {
      if (evidence.starts_with(kind)) return {{1, evidence}, evidence};
    }
  }
  return {};
}

}  // namespace

std::vector<Node> equal_nodes(int count) {
  std::vector<Node> nodes(count);
  for (int i = 0; i < count; ++i) {
    nodes[i].hello = {.min_nodes = count, .max_nodes = count, .host = "n" + std::to_string(i)};
  }
  return nodes;
}

Simulator::Simulator(std::vector<Node> nodes, Settings settings)
    : nodes_(std::move(nodes)), settings_(settings), random_(settings.seed), hosts_(nodes_.size()) {
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    at(origin + nodes_[node].starts_at, [this, node] { start(node); });
  }
}

void Simulator::crash(int node, Duration time) {
  at(origin + time, [this, node] {
    if (!is_up(node)) return;
    nodes_[node].crashed = true;
    nodes_[node].working = false;
    hang_up(node);
  });
}

void Simulator::cut_off(int node, Duration time, Duration length) {
  hosts_[node].cut_from = origin + time;
  hosts_[node].cut_until = origin + time + length;
}

void Simulator::tell(int node, Duration time, Member::Event event) {
  at(origin + time, [this, node, event = std::move(event)] { step(node, event); });
}

const std::vector<Node>& Simulator::run() {
  while (!agenda_.empty()) {
    auto next = agenda_.extract(agenda_.begin());
    now_ = next.key();
    require(now_ < end_of_time, "the job ends");
    next.mapped()();
  }
  for (const Node& node : nodes_) require(node.crashed || node.result, "every node that is alive exits");
  return nodes_;
}

// Either way between a node and the coordinator, in order.
void Simulator::transmit(int node, std::function<void()> arrive) {
  ++messages_;
  Time arrival = now_;
  if (node != 0) {
    arrival += Duration(random_() % 200);
    for (const Host* end : {&hosts_[node], hosts_.data()}) {
      if (arrival >= end->cut_from && arrival < end->cut_until) arrival = end->cut_until;
    }
  }
  hosts_[node].last_arrival = std::max(hosts_[node].last_arrival, arrival);
  at(hosts_[node].last_arrival, std::move(arrive));
}

void Simulator::start(int node) {
  const Time deadline = now_ + settings_.join_timeout;
  hosts_[node].member.emplace(Member::Config{nodes_[node].hello, "advice", deadline, settings_.node_timeout, {}, judge},
                              now_);
  if (node != 0) return search(node);
  coordinator_.emplace(Coordinator::Config{settings_.max_restarts, true, deadline, 30s, settings_.node_timeout, judge});
  hosts_[0].linked = true;
  step(0, Member::Connected{true});
  at(now_, [this] { listening_ = true; });
}

void Simulator::search(int node) {
  if (!is_up(node)) return;
  Host& host = hosts_[node];
  if (!listening_ || !is_up(0)) {
    step(node, Member::StillSearching{"nobody listens"});
    return at(now_ + 2s, [this, node] { search(node); });
  }
  host.peer = node_of_peer_.size();
  node_of_peer_.push_back(node);
  host.linked = true;
  step(node, Member::Connected{false});
}

void Simulator::hang_up(int node) {
  hosts_[node].linked = false;
  if (node != 0) {
    const PeerId peer = hosts_[node].peer;
    if (peer != local_peer) {
      transmit(node, [this, peer] { step_coordinator(Coordinator::Disconnected{peer, "closed"}); });
    }
    return;
  }
  for (int other = 1; other < std::ssize(nodes_); ++other) {
    transmit(other, [this, other] { step(other, Member::Disconnected{"closed"}); });
  }
}

void Simulator::step(int node, const Member::Event& event) {
  if (!is_up(node)) return;
  Host& host = hosts_[node];
  for (const auto& action : host.member->step(event, now_)) perform(node, action);
  const auto deadline = host.member->deadline();
  require(!std::holds_alternative<Member::Tick>(event) || !deadline || deadline > now_,
          "a member's tick is not futile");
  if (!deadline || std::exchange(host.alarm, deadline) == deadline) return;
  at(*deadline, [this, node, deadline] {
    if (hosts_[node].alarm == deadline) step(node, Member::Tick{});
  });
}

void Simulator::step_coordinator(const Coordinator::Event& event) {
  if (!is_up(0)) return;
  const auto deliver = [this](PeerId peer, const Member::Event& message) {
    const int node = node_of_peer_.at(peer);
    transmit(node, [this, node, peer, message] {
      if (hosts_[node].peer == peer && hosts_[node].linked) step(node, message);
    });
  };
  for (const auto& action : coordinator_->step(event, now_)) {
    if (const auto* send = std::get_if<Coordinator::Send>(&action)) {
      deliver(send->peer, Member::Received{send->message});
    }
    if (const auto* drop = std::get_if<Coordinator::Disconnect>(&action)) {
      deliver(drop->peer, Member::Disconnected{"closed"});
    }
    if (const auto* warning = std::get_if<Warn>(&action)) nodes_[0].warnings.push_back(warning->text);
    if (std::holds_alternative<Coordinator::ReleasePort>(action)) listening_ = false;
    if (std::holds_alternative<Coordinator::OpenStore>(action)) {
      require(std::ranges::none_of(nodes_, &Node::working), "the store is emptied only when all workers are gone");
    }
  }
  const auto deadline = coordinator_->deadline();
  require(!std::holds_alternative<Coordinator::Tick>(event) || !deadline || deadline > now_,
          "the coordinator's tick is not futile");
  if (!deadline || std::exchange(coordinator_alarm_, deadline) == deadline) return;
  at(*deadline, [this, deadline] {
    if (coordinator_alarm_ == deadline) step_coordinator(Coordinator::Tick{});
  });
}

void Simulator::perform(int node, const Member::Action& action) {
  Node& state = nodes_[node];
  if (const auto* send = std::get_if<Member::Send>(&action)) {
    transmit(node, [this, peer = hosts_[node].peer, message = send->message] {
      step_coordinator(Coordinator::Received{peer, message});
    });
  } else if (const auto* launching = std::get_if<Member::Launch>(&action)) {
    launch(node, launching->start);
  } else if (const auto* stop = std::get_if<Member::StopWorkers>(&action)) {
    require(state.working, "only running workers are stopped");
    state.signals.push_back(stop->signal);
    end_workers(node, settings_.stop_time + Duration(random_() % 3000), Fate::Kind::succeed,
                "stopped " + state.hello.host);
  } else if (const auto* signal = std::get_if<Member::SignalWorkers>(&action)) {
    state.signals.push_back(signal->signal);
  } else if (const auto* warning = std::get_if<Warn>(&action)) {
    state.warnings.push_back(warning->text);
  } else if (const auto* exit = std::get_if<Member::Exit>(&action)) {
    require(!state.working, "no node exits before its workers");
    state.result = exit->result;
    state.exited_at = std::chrono::floor<Duration>(now_ - origin);
    hang_up(node);
  } else {
    hang_up(node);
    at(now_ + 10ms, [this, node] { search(node); });
  }
}

void Simulator::launch(int node, const Start& start) {
  Node& state = nodes_[node];
  require(!state.working && start.generation == std::ssize(state.launches), "generations follow one another");
  state.launches.push_back(start);
  state.working = true;
  const Fate fate = start.generation < std::ssize(state.fates) ? state.fates[start.generation] : Fate{};
  const char* word = fate.kind == Fate::Kind::succeed ? "fine " : fate.kind == Fate::Kind::fail ? "failed " : "victim ";
  end_workers(node, fate.after, fate.kind, word + state.hello.host);
}

void Simulator::end_workers(int node, Duration after, Fate::Kind kind, const std::string& evidence) {
  at(now_ + after, [=, this, ticket = ++hosts_[node].pending_end] {
    if (ticket != hosts_[node].pending_end || !is_up(node)) return;
    if (kind != Fate::Kind::succeed) step(node, Member::WorkerFailed{kind == Fate::Kind::fail});
    nodes_[node].working = false;
    nodes_[node].last_evidence = evidence;
    step(node, Member::WorkersGone{evidence});
  });
}

}  // namespace simulation
