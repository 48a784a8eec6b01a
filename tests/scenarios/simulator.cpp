#include "tests/scenarios/simulator.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <utility>
#include "rendezvous/protocol/wording.hpp"

namespace simulation {
namespace {

// A suspect's `what` is one of these words.
Ruling judge(const Ending& ending) {
  if (!ending.lost.empty())
    return {{.code = rendezvous_failure_code, .text = "lost " + ending.lost.front().place.host}};
  for (const std::string word : {"failed ", "victim ", "stopped "}) {
    for (const Evidence& evidence : ending.evidence) {
      if (evidence.suspects.empty() || evidence.suspects[0].what != word) continue;
      const std::string text = word + evidence.host;
      return {{.code = 1, .text = text},
              Reason{.kind = Reason::Kind::worker_failed, .text = text},
              word == "failed " ? std::optional(evidence.suspects[0].rank) : std::nullopt};
    }
  }
  return {};
}

}  // namespace

std::string Node::verdict() const { return describe(result.value()); }

bool Node::was_told(std::string_view text) const {
  return std::ranges::any_of(warnings, [&](const std::string& each) { return each.find(text) != std::string::npos; });
}

std::vector<Node> equal_nodes(int count) {
  std::vector<Node> nodes(count);
  for (int i = 0; i < count; ++i) nodes[i] = {i, {.bounds = {count, count}, .host = "n" + std::to_string(i)}};
  return nodes;
}

std::vector<Node> elastic_nodes(int count, int min_nodes, int max_nodes) {
  std::vector<Node> nodes = equal_nodes(count);
  for (Node& node : nodes) node.hello.bounds = {min_nodes, max_nodes, true};
  return nodes;
}

Node successor(const Node& node, Duration starts_at) { return {node.host, node.hello, starts_at}; }

Simulator::Simulator(std::vector<Node> nodes, const Settings& settings)
    : nodes_(std::move(nodes)),
      settings_(settings),
      agenda_(settings.seed),
      network_(agenda_, settings.latency, settings.join_timeout + 2 * Timing(settings.node_timeout).vacated(),
               std::bind_front(&Simulator::when_awake, this)),
      agents_(nodes_.size()) {
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    agenda_.at(origin + nodes_[node].starts_at, [this, node] { start(node); });
  }
}

void Simulator::crash(int node, Duration at) {
  agenda_.at(origin + at, [this, node] {
    if (!is_up(node)) return;
    trace(node, "crashes");
    nodes_[node].crashed = true;
    if (std::exchange(nodes_[node].working, false))
      --working_[{agents_[node].job, nodes_[node].launches.back().generation}];
    network_.kill(node);
  });
}

void Simulator::power_off(int node, Duration at) {
  cut_off(nodes_[node].host, at, 24h);
  crash(node, at);
}

void Simulator::vanish(int node, Duration at) {
  pause(node, at, 1h);
  agenda_.at(origin + at, [this, node] { network_.leave_job_port(node); });
  crash(node, at + 50min);
}

void Simulator::cut_off(int host, Duration at, Duration length) {
  cut(host, Network::anywhere, at, length);
  cut(Network::anywhere, host, at, length);
}

void Simulator::wall_off(int host, Duration at, Duration length) {
  reject(host, Network::anywhere, at, length);
  reject(Network::anywhere, host, at, length);
}

void Simulator::reset_connections(int node, Duration at) {
  agenda_.at(origin + at, [this, node] { network_.reset_connections(node); });
}

void Simulator::pause(int node, Duration at, Duration length) {
  agenda_.at(origin + at, [this, node, length] {
    Agent& agent = agents_[node];
    if (!is_up(node) || agent.asleep_until > agenda_.now()) return;
    trace(node, fmt::format("sleeps for {} ms", length.count()));
    agent.asleep_until = agenda_.now() + length;
    network_.suspend(node, agent.asleep_until);
  });
}

void Simulator::erase_entry(Duration at) {
  agenda_.at(origin + at, [this] { network_.erase_entry(); });
}

void Simulator::tell(int node, Duration at, Event event) {
  agenda_.at(origin + at, [this, node, event = std::move(event)] { when_awake(node, [event] { return event; }); });
}

const std::vector<Node>& Simulator::run() {
  agenda_.run();
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    require(nodes_[node].crashed || (nodes_[node].result && agents_[node].is_retired),
            "every node that is alive exits");
  }
  return nodes_;
}

void Simulator::start(int node) {
  Config config{.hello = nodes_[node].hello,
                .has_registry = settings_.has_registry,
                .advice = "advice",
                .join_timeout = settings_.join_timeout,
                .last_call = settings_.last_call,
                .max_restarts = settings_.max_restarts,
                .restart_policy = settings_.restart_policy,
                .max_regroupings = settings_.max_regroupings,
                .judge = judge,
                .time_of_day = agenda_.elapsed()};
  for (int host = 0; host < settings_.endpoints; ++host)
    config.endpoints.push_back({.address = fmt::format("n{}", host), .port = job_port});
  config.hello.id = fmt::format("{}-{}", agenda_.below(1000000), node);
  config.hello.node_timeout = settings_.node_timeout;
  const int peer_port = network_.attach(node, nodes_[node].host);
  if (config.hello.bounds.is_elastic || settings_.has_registry) config.hello.peer_port = peer_port;
  agents_[node].machine = std::make_unique<Participant>(std::move(config), agenda_.now());
  step(node, Tick{});
}

void Simulator::when_awake(int node, Network::Arrival arrival) {
  if (!is_up(node)) return;
  // Also at the very end of the pause, so as not to overtake what has waited for it.
  if (const Time end = agents_[node].asleep_until; agenda_.now() <= end) {
    return agenda_.at(end, [this, node, arrival = std::move(arrival)] {
      if (const auto event = is_up(node) ? arrival() : std::nullopt) step(node, *event);
    });
  }
  if (const auto event = arrival()) step(node, *event);
}

void Simulator::step(int node, const Event& event) {
  Agent& agent = agents_[node];
  if (const auto* failed = std::get_if<Unanswered>(&event); failed && failed->connection == agent.search_connection) {
    agenda_.after(500ms, [this, node] { search(node); });
    return step(node, StillSearching{"nobody listens"});
  }
  const auto* received = std::get_if<Received>(&event);
  const auto* cluster_state = received ? std::get_if<ClusterState>(&received->message) : nullptr;
  if (cluster_state) agent.recorded_job = cluster_state->job;
  if (received && observer_) observer_(node, received->message);

  for (Action& action : agent.machine->step(event, agenda_.now())) perform(node, std::move(action));
  check_overlap(node);
  const auto deadline = agent.is_retired ? std::nullopt : agent.machine->deadline();
  require(!std::holds_alternative<Tick>(event) || !deadline || deadline > agenda_.now(), "a tick is not futile");
  if (!deadline || (agent.alarm && agent.alarm <= deadline)) return;
  agent.alarm = deadline;
  agenda_.at(*deadline, [this, node, deadline] {
    if (agents_[node].alarm != deadline) return;
    when_awake(node, [this, node] {
      agents_[node].alarm.reset();
      return Tick{};
    });
  });
}

void Simulator::search(int node) {
  if (!is_up(node)) return;
  if (const int host = nodes_[node].host; host < settings_.endpoints && network_.take_job_port(node)) {
    return when_awake(node, [host] { return Listening{job_port, host}; });
  }
  const ConnectionId connection = network_.number_connection();
  agents_[node].search_connection = connection;
  const Contact endpoint{.address = fmt::format("n{}", agents_[node].searches++ % settings_.endpoints),
                         .port = job_port};
  network_.call(node, connection, endpoint, [connection](const Route& route) { return Found{connection, route}; });
}

void Simulator::perform(int node, Action action) {
  if (auto* send = std::get_if<Send>(&action)) {
    network_.send(node, send->connection, std::move(send->message));
  } else if (const auto* call = std::get_if<Dial>(&action)) {
    network_.call(node, call->connection, call->contact,
                  [connection = call->connection](const Route& route) { return Answered{connection, route}; });
  } else if (const auto* hang_up = std::get_if<HangUp>(&action)) {
    network_.hang_up(node, hang_up->connection);
  } else if (auto* exchange = std::get_if<Exchange>(&action)) {
    network_.exchange(node, std::move(*exchange));
  } else if (std::holds_alternative<Search>(action)) {
    agenda_.after(agents_[node].searches == 0 ? 0ms : 100ms, [this, node] { search(node); });
  } else if (std::holds_alternative<TakePort>(action) && network_.take_job_port(node)) {
    tell(node, agenda_.elapsed(), Listening{job_port, unstated});
  } else if (std::holds_alternative<Retire>(action)) {
    agents_[node].is_retired = true;
    network_.detach(node);
  } else if (const auto* duty = std::get_if<AgentAction>(&action)) {
    perform_duty(node, *duty);
  }
}

void Simulator::perform_duty(int node, const AgentAction& duty) {
  Node& state = nodes_[node];
  if (const auto* launching = std::get_if<Launch>(&duty)) {
    launch(node, launching->start);
  } else if (const auto* stop = std::get_if<StopWorkers>(&duty)) {
    require(state.working, "only running workers are stopped");
    trace(node, fmt::format("stops its workers with signal {}", stop->signal));
    require(stop->signal == SIGKILL || !agents_[node].is_holding, "held workers are not woken by a signal");
    state.signals.push_back(stop->signal);
    const Duration time = stop->signal == SIGKILL ? agenda_.below(200ms) : settings_.stop_time + agenda_.below(3s);
    if (!agents_[node].is_killing) end_workers(node, time, Fate::Kind::succeed, "stopped ");
    agents_[node].is_killing = agents_[node].is_killing || stop->signal == SIGKILL;
  } else if (const auto* signal = std::get_if<SignalWorkers>(&duty)) {
    state.signals.push_back(signal->signal);
  } else if (const auto* hold = std::get_if<HoldWorkers>(&duty)) {
    trace(node, hold->is_held ? "holds its workers" : "lets its workers go on");
    agents_[node].is_holding = hold->is_held;
    state.was_held = true;
  } else if (const auto* warning = std::get_if<Warn>(&duty)) {
    trace(node, describe(warning->reason));
    state.warnings.push_back(describe(warning->reason));
  } else if (const auto* setback = std::get_if<Setback>(&duty)) {
    state.setbacks.push_back(*setback);
  } else if (const auto* exit = std::get_if<Exit>(&duty)) {
    require(!state.working && !state.result, "a node exits once, and not before its workers");
    trace(node, fmt::format("exits with {}: {}", exit->result.code, describe(exit->result)));
    state.result = exit->result;
    state.exited_at = agenda_.elapsed();
  }
}

void Simulator::launch(int node, const Start& start) {
  Node& state = nodes_[node];
  trace(node, fmt::format("starts generation {} as node {} of {} under {}: {}", start.generation, start.place.node_rank,
                          start.node_count, start.coordinator.host, describe(start.reason)));
  require(!state.working && (state.launches.empty() || start.generation > state.launches.back().generation),
          "generations follow one another");
  agents_[node].job = agents_[node].recorded_job;
  check_chain(node, start);
  state.launches.push_back(start);
  state.launched_at.push_back(agenda_.elapsed());
  state.working = true;
  agents_[node].is_killing = false;
  const Fate fate = start.generation < std::ssize(state.fates)
                        ? state.fates[start.generation]
                        : Fate{.after = std::max<Duration>(10s, settings_.work_end - agenda_.elapsed())};
  end_workers(node, fate.after, fate.kind,
              fate.kind == Fate::Kind::succeed ? "fine "
              : fate.kind == Fate::Kind::fail  ? "failed "
                                               : "victim ");
}

// Workers that were suspended with their agent are past their lease. They must not outlast its first step.
void Simulator::check_overlap(int node) const {
  const Agent& agent = agents_[node];
  if (agent.asleep_until == Time() || !nodes_[node].working || agent.is_holding || agent.is_killing) return;
  for (int other = 0; other < std::ssize(nodes_); ++other) {
    const Node& each = nodes_[other];
    if (!each.working || agents_[other].job != agent.job || each.launched_at.back() < nodes_[node].launched_at.back())
      continue;
    require(each.launches.back().generation == nodes_[node].launches.back().generation,
            "no workers run on beside a later generation");
  }
}

void Simulator::check_chain(int node, const Start& start) {
  const NodeId& job = agents_[node].job;
  const auto lives = [&](const auto& each) {
    return each.first.first == job && each.first.second != start.generation && each.second > 0;
  };
  if (std::ranges::any_of(working_, lives)) {
    for (int other = 0; other < std::ssize(nodes_); ++other) {
      if (!nodes_[other].working || agents_[other].job != job) continue;
      const Agent& agent = agents_[other];
      const bool has_slept = agent.asleep_until > origin;
      if (has_slept && (agent.asleep_until >= agenda_.now() || agent.is_holding || agent.is_killing)) continue;
      require(nodes_[other].launches.back().generation == start.generation, "no two generations live at once");
    }
  }
  ++working_[{job, start.generation}];

  auto& generations = starts_[job];
  // Where a registry's entry outlives all its nodes, others may begin the job anew.
  if (settings_.has_registry && start.generation == 0 && !start.reason &&
      (generations.size() > 1 || generations[0].contains(start.place.node_rank) ||
       (!generations[0].empty() && working_[{job, 0}] == 1))) {
    generations.clear();
  }
  auto& places = generations[start.generation];
  require(places.emplace(start.place.node_rank, start).second, "a generation has each node rank once");
  require(generations.rbegin()->first == start.generation, "no generation starts after a later one");
  require(start.restarts <= settings_.max_restarts, "restarts keep their limit");
  const Start& other = places.begin()->second;
  require(other.world_size == start.world_size && other.node_count == start.node_count &&
              other.restarts == start.restarts && other.coordinator.host == start.coordinator.host,
          "the nodes of a generation are told the same");
  const Bounds& bounds = nodes_[node].hello.bounds;
  require(start.node_count >= bounds.min_nodes && start.node_count <= bounds.max_nodes &&
              start.world_size >= bounds.min_workers && start.world_size <= bounds.max_workers,
          "a generation keeps the job's bounds");
  if (std::ssize(places) < start.node_count) return;
  int next_rank = 0;
  for (const auto& [_, each] : places)
    require(std::exchange(next_rank, next_rank + each.place.workers) == each.place.first_rank, "ranks are dense");
  require(next_rank == start.world_size, "ranks fill the world");
}

void Simulator::end_workers(int node, Duration after, Fate::Kind kind, const std::string& word) {
  agenda_.after(after, [=, this, ticket = ++agents_[node].pending_end] {
    when_awake(node, [=, this]() -> std::optional<Event> {
      Node& state = nodes_[node];
      if (ticket != agents_[node].pending_end) return std::nullopt;
      const Start& start = state.launches.back();
      if (kind != Fate::Kind::succeed) step(node, WorkerFailed{kind == Fate::Kind::fail});
      ++agents_[node].pending_end;
      state.working = false;
      --working_[{agents_[node].job, start.generation}];
      state.last_evidence = word + state.hello.host;
      trace(node, state.last_evidence);
      Evidence evidence{.host = state.hello.host};
      for (int rank = start.place.first_rank; rank < start.place.first_rank + start.place.workers; ++rank)
        evidence.add({.cause = word == "fine " ? Cause::none : Cause::own_error,
                      .rank = rank,
                      .unprompted = true,
                      .what = word});
      return WorkersGone{evidence};
    });
  });
}

void Simulator::trace(int node, const std::string& text) const {
  static const bool is_wanted = std::getenv("IDIST_TRACE") != nullptr;
  if (is_wanted)
    fmt::print("{:7} ms  node {} on {}: {}\n", agenda_.elapsed().count(), node, nodes_[node].hello.host, text);
}

}  // namespace simulation
