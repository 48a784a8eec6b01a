#include "rendezvous/protocol/wording.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

namespace idistrun::membership {
namespace {

template <class Name>
std::string first_few(const std::vector<Name>& names) {
  const std::size_t shown = std::min(names.size(), JoinStatus::names_shown);
  return fmt::format("{}{}", fmt::join(std::span(names).first(shown), ", "), shown < names.size() ? ", ..." : "");
}

std::string describe_count(const JoinStatus& status) {
  const Bounds& bounds = status.bounds;
  const std::string joined = fmt::format("joined ({})", first_few(status.hosts));
  if (status.nodes >= bounds.min_nodes && status.workers < bounds.min_workers)
    return fmt::format("{} of at least {} workers {}", status.workers, bounds.min_workers, joined);
  if (bounds.min_nodes < bounds.max_nodes)
    return fmt::format("{} of {} to {} nodes {}", status.nodes, bounds.min_nodes, bounds.max_nodes, joined);
  if (status.nodes > bounds.max_nodes) return fmt::format("{} nodes {}", status.nodes, joined);
  std::string text = fmt::format("{} of {} nodes {}", status.nodes, bounds.max_nodes, joined);
  if (status.nodes == bounds.max_nodes) return text;
  const std::vector<int>& missing = status.missing_node_ranks;
  if (missing.empty()) return fmt::format("{}; missing: {} more", text, bounds.max_nodes - status.nodes);
  return fmt::format("{}; missing: node rank{} {}", text, missing.size() == 1 ? "" : "s", first_few(missing));
}

const char* describe_stage(Finish::Stage stage) {
  using enum Finish::Stage;
  if (stage == before_start) return "before the job started";
  if (stage == without_coordinator) return "while the job had no coordinator";
  return stage == restarting ? "before a restart" : "before a regrouping";
}

std::string describe_interruption(const Finish& finish) {
  const char* what = finish.reason.kind == Reason::Kind::time_limit ? "--time-limit ran out" : "interrupted";
  if (finish.stage == Finish::Stage::regrouping)
    return fmt::format("{} on {} while the job was regrouping", what, finish.reason.host);
  return fmt::format("{} {}{}{}", what, describe_stage(finish.stage), finish.text.empty() ? "" : ": ", finish.text);
}

std::string describe_pause(const Finish& finish) {
  const std::string earlier =
      finish.reason ? "before that, " + describe(finish.reason) : "the job had lost its coordinator";
  return fmt::format("stopped on request: SIGUSR1 came {}; start the job again to go on\n{}",
                     describe_stage(finish.stage), finish.text.empty() ? earlier : finish.text);
}

}  // namespace

std::string describe(const Disconnect& disconnect) {
  using enum Disconnect::Kind;
  switch (disconnect.kind) {
    case broken:
      break;
    case silent:
      return fmt::format("it was silent for {} s", disconnect.silence.count() / 1000);
    case port_refuses:
      return "its port refuses calls";
    case unanswered:
      return "it does not answer";
    case launcher_ended:
      return "its launcher has ended";
    case gave_up:
      return "it had given the coordinator up";
    case left:
      return "it has left";
    case stepped_down:
      return "it has stepped down";
    case dismissed_us:
      return "it had given this node up";
    case voted_out:
      return "it has been voted out";
    case election_called:
      return "an election has been called";
    case cut_off:
      return "it is cut off from the other nodes";
    case quorum_lost:
      return "it has lost most of its voters";
    case registry_unreachable:
      return "it cannot reach the registry";
    case replaced_in_registry:
      return "the registry no longer names it";
  }
  return disconnect.error;
}

std::string describe(const Reason& reason) {
  using enum Reason::Kind;
  const std::string& host = reason.host;
  switch (reason.kind) {
    case could_not_start:
      return host + " could not start its workers";
    case node_lost:
      return fmt::format("{} was lost: {}", host, describe(reason.disconnect));
    case coordinator_lost:
      return fmt::format("lost the coordinator on {}: {}", host, describe(reason.disconnect));
    case coordinator_replaced:
      return host + ", the coordinator, was lost";
    case node_silent:
      return fmt::format("{} has been silent for {} s; it is given up at --node-timeout", host,
                         reason.stall.count() / 1000);
    case stepped_down:
      return "this node is no longer the coordinator: " + describe(reason.disconnect);
    case node_left:
      return host + " has left";
    case nodes_joined:
      return reason.more_nodes == 0 ? host + " has joined"
                                    : fmt::format("{} and {} more have joined", host, reason.more_nodes);
    case straggler:
      return reason.text + (reason.is_node_replaced ? "\na spare takes the place of its node" : "");
    case entry_lost:
      return "the registry's entry was lost";
    default:
      return reason.text + (reason.is_node_replaced ? "\nthat node has failed before, so a spare takes its place" : "");
  }
}

std::string describe(const JoinStatus& status) {
  std::string text = describe_count(status);
  if (status.stale_node_rank != unstated) {
    text += fmt::format("; node {} of the last generation is out of touch, and its workers get time to stop",
                        status.stale_node_rank);
  }
  if (!status.running_on.empty())
    text += fmt::format("; {} has this job running, and looks for its coordinator", status.running_on);
  return text;
}

std::string describe(const Finish& finish) {
  using enum Finish::Kind;
  switch (finish.kind) {
    case stated:
      break;
    case refused:
      return "refused: " + finish.text;
    case timed_out:
      return "rendezvous timed out: " + finish.text;
    case too_few_nodes:
      return fmt::format("root cause: {}\ntoo few nodes were left, and no more came: {}", describe(finish.reason),
                         finish.text);
    case interrupted:
      return describe_interruption(finish);
    case paused:
      return describe_pause(finish);
    case left:
      return fmt::format(
          "this node has left the job{}",
          finish.code == 128 + SIGKILL ? ", but its workers had to be killed before they were done" : "");
  }
  return finish.text;
}

}  // namespace idistrun::membership
