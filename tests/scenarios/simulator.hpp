// Runs the real membership state machines on a simulated network, clock and workers. Everything follows from a seed.
// It checks all along that no two generations of a job live at once, and that the generations form one chain.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/membership/participant.hpp"
#include "tests/scenarios/network.hpp"

namespace simulation {

// What a node's workers do in one generation, unless they are stopped first.
struct Fate {
  enum class Kind { succeed, fail, lose_connection };
  Kind kind = Kind::succeed;
  Duration after = 10s;
};

// One run of an agent. The next on the same host is another Node.
struct Node {
  int host = 0;
  Hello hello;
  Duration starts_at{};
  std::vector<Fate> fates;  // by generation; beyond the last, success at the end of the work

  // What happened.
  std::vector<Start> launches;
  std::vector<Duration> launched_at;
  std::vector<int> signals;
  std::vector<std::string> warnings;
  std::vector<Setback> setbacks;
  std::optional<Finish> result;
  Duration exited_at{};
  bool crashed = false;
  bool working = false;
  bool was_held = false;
  std::string last_evidence;

  std::string verdict() const;
  bool was_told(std::string_view text) const;
};

// The judge blames the first node that failed by itself, and gives its host as verdict.
class Simulator {
 public:
  struct Settings {
    unsigned seed = 0;
    int max_restarts = 0;
    std::optional<int> max_regroupings;
    Duration join_timeout = 600s;
    Duration node_timeout = 60s;
    Duration last_call = 30s;
    Duration stop_time{};  // that workers need at least
    Duration work_end{};
    Duration latency = 100ms;
    int endpoints = 1;  // the first hosts
    bool has_registry = false;
    RestartPolicy restart_policy;
  };

  Simulator(std::vector<Node> nodes, const Settings& settings);

  void crash(int node, Duration at);
  // It says nothing, and refuses nothing.
  void power_off(int node, Duration at);
  // The same, but its host's name goes on to another machine.
  void vanish(int node, Duration at);
  void cut_off(int host, Duration at, Duration length);
  void cut(int from, int to, Duration at, Duration length) {
    network_.cut(from, to, origin + at, origin + at + length);
  }
  void reject(int from, int to, Duration at, Duration length) {
    network_.reject(from, to, origin + at, origin + at + length);
  }
  // Rejects what goes to the host and what comes from it.
  void wall_off(int host, Duration at, Duration length);
  void reset_connections(int node, Duration at);
  // Its agent and its workers.
  void pause(int node, Duration at, Duration length);
  void erase_entry(Duration at);
  void tell(int node, Duration at, Event event);
  // For faults that have to strike at one step of the protocol: `observer` sees each message before its receiver does.
  void observe(std::function<void(int node, const Message& message)> observer) { observer_ = std::move(observer); }
  Duration now() const { return agenda_.elapsed(); }

  // Throws std::logic_error when an invariant breaks. With IDIST_TRACE set, prints what happens.
  const std::vector<Node>& run();
  long messages() const { return network_.messages(); }

 private:
  struct Agent {
    std::unique_ptr<Participant> machine;
    std::optional<Time> alarm;
    bool is_retired = false;
    int searches = 0;
    std::optional<ConnectionId> search_connection;
    Time asleep_until;
    bool is_holding = false;
    bool is_killing = false;
    NodeId job;           // that its workers belong to
    NodeId recorded_job;  // that it has last been welcome in
    int pending_end = 0;  // names the one scheduled end of its workers that still counts
  };

  bool is_up(int node) const { return agents_[node].machine && !nodes_[node].crashed && !agents_[node].is_retired; }
  void start(int node);
  void when_awake(int node, Network::Arrival arrival);
  void step(int node, const Event& event);
  void perform(int node, Action action);
  void perform_duty(int node, const AgentAction& duty);
  void search(int node);
  void launch(int node, const Start& start);
  void check_overlap(int node) const;
  void check_chain(int node, const Start& start);
  void end_workers(int node, Duration after, Fate::Kind kind, const std::string& word);
  void trace(int node, const std::string& text) const;

  std::vector<Node> nodes_;
  Settings settings_;
  Agenda agenda_;
  Network network_;
  std::vector<Agent> agents_;
  std::function<void(int, const Message&)> observer_;
  std::map<NodeId, std::map<int, std::map<int, Start>>> starts_;  // by job, generation and node rank
  std::map<std::pair<NodeId, int>, int> working_;                 // by job and generation
};

std::vector<Node> equal_nodes(int count);
std::vector<Node> elastic_nodes(int count, int min_nodes, int max_nodes);
// The next agent on the same host.
Node successor(const Node& node, Duration starts_at);

}  // namespace simulation
