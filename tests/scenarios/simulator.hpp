// Runs the real membership state machines on a simulated network, clock and workers. Everything follows from a seed.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "rendezvous/membership/coordinator.hpp"
#include "rendezvous/membership/member.hpp"

namespace simulation {

using namespace idistrun::membership;
using namespace std::chrono_literals;

// What a node's workers do in one generation, unless they are stopped first.
struct Fate {
  enum class Kind { succeed, fail, lose_connection };
  Kind kind = Kind::succeed;
  Duration after = 10s;
};

struct Node {
  Hello hello;
  Duration starts_at{};
  std::vector<Fate> fates;  // by generation; success beyond the last

  // What happened.
  std::vector<Start> launches;
  std::vector<int> signals;
  std::vector<std::string> warnings;
  std::optional<Finish> result;
  Duration exited_at{};
  bool crashed = false;
  bool working = false;
  std::string last_evidence;
};

// Node 0 hosts the coordinator. The judge blames the first node that failed by itself, and gives its host as verdict.
class Simulator {
 public:
  struct Settings {
    unsigned seed = 0;
    int max_restarts = 0;
    Duration join_timeout = 600s;
    Duration node_timeout = 60s;
    Duration stop_time{};  // that workers need at least
  };

  Simulator(std::vector<Node> nodes, Settings settings);

  void crash(int node, Duration at);
  // TCP delivers everything once the link is back.
  void cut_off(int node, Duration at, Duration length);
  void tell(int node, Duration at, Member::Event event);

  // Throws std::logic_error when an invariant breaks.
  const std::vector<Node>& run();
  long messages() const { return messages_; }

 private:
  struct Host {
    std::optional<Member> member;
    std::optional<Time> alarm;
    PeerId peer = local_peer;
    bool linked = false;
    Time cut_from;
    Time cut_until;
    Time last_arrival;
    int pending_end = 0;  // names the one scheduled end of its workers that still counts
  };

  void at(Time time, std::function<void()> action) { agenda_.emplace(std::max(time, now_), std::move(action)); }
  void transmit(int node, std::function<void()> arrive);
  bool is_up(int node) const { return hosts_[node].member && !nodes_[node].crashed && !nodes_[node].result; }
  void start(int node);
  void search(int node);
  void hang_up(int node);
  void step(int node, const Member::Event& event);
  void step_coordinator(const Coordinator::Event& event);
  void perform(int node, const Member::Action& action);
  void launch(int node, const Start& start);
  void end_workers(int node, Duration after, Fate::Kind kind, const std::string& evidence);

  std::vector<Node> nodes_;
  Settings settings_;
  std::mt19937 random_;
  std::vector<Host> hosts_;
  std::optional<Coordinator> coordinator_;
  std::optional<Time> coordinator_alarm_;
  bool listening_ = false;
  std::vector<int> node_of_peer_{0};
  std::multimap<Time, std::function<void()>> agenda_;
  Time now_;
  long messages_ = 0;
};

std::vector<Node> equal_nodes(int count);

}  // namespace simulation
