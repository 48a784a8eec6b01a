// The nodes of the last generation whose workers may still be alive. The next one waits until there are none.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "rendezvous/protocol/context.hpp"

namespace idistrun::membership {

class StaleWorkers {
 public:
  explicit StaleWorkers(Context& context) : context_(context) {}

  // Its workers are sure to be gone at `vacated`.
  void add(int node_rank, Time vacated) { vacated_[node_rank] = vacated; }
  void clear(int node_rank) { vacated_.erase(node_rank); }
  bool is_empty() const { return vacated_.empty(); }
  int first() const { return vacated_.begin()->first; }

  // Returns whether the event was its own.
  bool take(const Event& event) {
    const auto* answered = std::get_if<Answered>(&event);
    const auto* failed = std::get_if<Unanswered>(&event);
    const auto probe = answered ? probes_.find(answered->connection)
                       : failed ? probes_.find(failed->connection)
                                : probes_.end();
    if (probe == probes_.end()) return false;
    refusing_.erase(probe->second);
    if (failed && failed->refused) refusing_.insert(probe->second);
    context_.hang_up(probe->first);
    probes_.erase(probe);
    return true;
  }

  // Owed at each beat. The workers of a sampled node that is gone have gone with it.
  void look(const std::vector<SampledNode>& sampled_nodes) {
    while (!is_empty() && vacated_.begin()->second <= context_.now) vacated_.erase(vacated_.begin());
    if (is_empty()) return;
    for (const SampledNode& node : sampled_nodes) {
      if (context_.is_gone(node.contact.id)) clear(node.node_rank);
    }
  }

  // Owed at each beat by a newcomer that has found a job in a registry, and has met none of its nodes. It has watched
  // none of them, so it takes the job for dead if every sampled node refuses calls.
  void look_for_survivors(const std::vector<SampledNode>& sampled_nodes) {
    if (std::ranges::all_of(sampled_nodes,
                            [&](const SampledNode& each) { return refusing_.contains(each.node_rank); })) {
      for (const SampledNode& node : sampled_nodes) clear(node.node_rank);
    }
    if (is_empty() || context_.now < next_probe_) return;
    next_probe_ = context_.now + context_.timing.beat();
    for (const SampledNode& node : sampled_nodes) {
      if (!context_.can_call(node.contact)) continue;
      const auto is_its = [&](const auto& probe) { return probe.second == node.node_rank; };
      if (std::ranges::none_of(probes_, is_its)) probes_[context_.call(node.contact)] = node.node_rank;
    }
  }

  void end() {
    for (const auto& [connection, _] : std::exchange(probes_, {})) context_.hang_up(connection);
  }

 private:
  Context& context_;
  std::map<int, Time> vacated_;
  std::map<ConnectionId, int> probes_;
  std::set<int> refusing_;
  Time next_probe_;
};

}  // namespace idistrun::membership
