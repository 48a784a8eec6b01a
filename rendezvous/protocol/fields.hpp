// The fields of everything that travels as JSON, and the ranges of its numbers: one table for writing and reading.
// A member's name is its key. So the names of SelfReport are also those that the Python hook writes, and the names of
// ClusterState and its parts are stored in registries, apart from those that codec.cpp translates.
#pragma once

#include <algorithm>
#include <boost/describe/class.hpp>
#include <climits>
#include <concepts>
#include <csignal>
#include <initializer_list>
#include <string_view>

#include "rendezvous/protocol/messages.hpp"

#define IDIST_FIELDS(Type, ...)                  \
  BOOST_DESCRIBE_STRUCT(Type, (), (__VA_ARGS__)) \
  constexpr std::string_view type_name(const Type* /*tag*/) { return #Type; }

namespace idistrun::membership {

IDIST_FIELDS(Contact, id, host, address, port)
IDIST_FIELDS(Bounds, min_nodes, max_nodes, is_elastic, min_workers, max_workers)
IDIST_FIELDS(Disconnect, kind, error, silence)
IDIST_FIELDS(Reason, kind, host, rank, exit_code, signal, stall, disconnect, more_nodes, is_node_replaced, text)
IDIST_FIELDS(JoinStatus, bounds, nodes, workers, hosts, missing_node_ranks, stale_node_rank, running_on)
IDIST_FIELDS(ErrorRecord, message, callstack, timestamp)
IDIST_FIELDS(ToldStep, has_started_over, number)
IDIST_FIELDS(Finding, cause, rank, pid, exit_code, signal, request, what, lines, record, log, host, stall, collectives,
             timed_out, has_own_origin, headline, raised_at, was_caught, named, alike, step, out_of_memory)
IDIST_FIELDS(Absence, rank, pid, idle, collectives, may_be_waiting, lines)
IDIST_FIELDS(Evidence, host, suspects, failed, followed, killed, paused, finished, absence, step)

IDIST_FIELDS(StackFrame, function, file, line, offset, source)
IDIST_FIELDS(Wait, operation, data, group, number, peers, joining, queued, anyone)
IDIST_FIELDS(GroupProgress, name, first_rank, size, entered, arrivals)
IDIST_FIELDS(Loader, pid, descriptor, stack)
IDIST_FIELDS(SelfReport, joined, collectives, wait, groups, stack, call_stack, repeats, runs_ahead, loader, handling)
IDIST_FIELDS(Heartbeat::Number, name, value)
IDIST_FIELDS(Heartbeat::Section, name, seconds, timeout)
IDIST_FIELDS(Heartbeat, step, rate, numbers, silence, sections)
IDIST_FIELDS(RankState, rank, node, host, pid, condition, inspected, answered, has_current_stack, said, idle, waited,
             unblocked, waiting_share, message_share, cpu_percent, memory_bytes, resting, has_finished, parting_words,
             heartbeat, since_debugger)

IDIST_FIELDS(SurveyScope, usage, all_stacks, stacks)
IDIST_FIELDS(SurveyRequest, round, scope)
IDIST_FIELDS(SurveyResponse, round, heard_at, sent_at, ranks)
IDIST_FIELDS(Stalled, warn, timeout, waited)
IDIST_FIELDS(HangWarning, reason)
IDIST_FIELDS(HangTimeout, culprit)
IDIST_FIELDS(MuchWaiting, )
IDIST_FIELDS(SwapRequest, reason)
IDIST_FIELDS(Departure, has_failed)
IDIST_FIELDS(LookAtIdleRanks, )
IDIST_FIELDS(PostMortemRequest, rank)
IDIST_FIELDS(PostMortemTurn, rank, is_over)
IDIST_FIELDS(StateRequest, )
IDIST_FIELDS(StateCall, address, port, token)
IDIST_FIELDS(StoreRequest, address, host, needs_hosts)
IDIST_FIELDS(StoreLocation, port, address, stated_address, host, jax_port, session, hosts)
IDIST_FIELDS(OwnerRequest::Item, ticket, from_address, from_port, to_address, to_port)
IDIST_FIELDS(OwnerRequest, items)
IDIST_FIELDS(OwnerResponse::Item, ticket, owner)
IDIST_FIELDS(OwnerResponse, items)
IDIST_FIELDS(Note, to, body, from, generation)

IDIST_FIELDS(LastGeneration, generation, node_rank, node_count)
IDIST_FIELDS(Hello, id, bounds, node_timeout, run_id, role, program, host, workers, node_rank, insists, scheduler_order,
             advertised_address, peer_port, can_run, job, term, last_generation, is_leaving, is_working,
             had_pause_signal, wants_pause, has_finished, twin_generation)
IDIST_FIELDS(Resume, id, attempt, received)
IDIST_FIELDS(Welcome, peer_port, id, host, term, received, sent)
IDIST_FIELDS(Dismissed, )
IDIST_FIELDS(Goodbye, gone, job, succeeded)
IDIST_FIELDS(Watch, from, to)
IDIST_FIELDS(Ping, sent, echo, received)
IDIST_FIELDS(Pong, sent, echo, received, age)
IDIST_FIELDS(Failed, generation, certain)
IDIST_FIELDS(Done, generation, evidence, lingers, has_finished)
IDIST_FIELDS(Interrupt, signal, delivered, time_limit, leaves)
IDIST_FIELDS(Notify, signal, delivered)
IDIST_FIELDS(Waiting, status, what, left)
IDIST_FIELDS(NodeAssignment, host, node_rank, first_rank, workers)
IDIST_FIELDS(Run, nodes, workers)
IDIST_FIELDS(Start, generation, restarts, max_restarts, node_count, world_size, role_first_rank, role_size, layout,
             place, coordinator, serves_store, store_port, store_node, coordinator_address, seen_address,
             reached_address, reason, is_regrouping, repeats_pause_signal)
IDIST_FIELDS(Stop, generation, signal, delivered, is_last)
IDIST_FIELDS(Released, )
IDIST_FIELDS(Finish, code, kind, reason, stage, text, record, node_only)

IDIST_FIELDS(FailureStreak, code, likeness, reached, alike, quick)
IDIST_FIELDS(SampledNode, contact, node_rank, has_finished)
IDIST_FIELDS(JobState, generation, node_count, sampled_nodes, other_nodes, restarts, regroupings, max_restarts,
             serves_store, is_over, reason, has_succeeded, failures)
IDIST_FIELDS(ClusterState, job, term, index, leader, job_state, voters, old_voters)
IDIST_FIELDS(Acknowledge, index)
IDIST_FIELDS(VoteRequest, job, candidate, term, state_term, state_index, is_pre_vote)
IDIST_FIELDS(VoteResponse, voter, term, granted, quiet)
IDIST_FIELDS(Redirect, coordinator)
IDIST_FIELDS(Invite, coordinator, precedence, terms)
IDIST_FIELDS(Merge, job, coordinator)

constexpr auto last_of(Disconnect::Kind /*any*/) { return Disconnect::Kind::replaced_in_registry; }
constexpr auto last_of(Reason::Kind /*any*/) { return Reason::Kind::straggler; }
constexpr auto last_of(Cause /*any*/) { return Cause::ended_by_request; }
constexpr auto last_of(Condition /*any*/) { return Condition::unreachable; }
constexpr auto last_of(OwnerResponse::Owner /*any*/) { return OwnerResponse::Owner::another_machine; }
constexpr auto last_of(Waiting::For /*any*/) { return Waiting::For::vacancy; }
constexpr auto last_of(Finish::Kind /*any*/) { return Finish::Kind::left; }
constexpr auto last_of(Finish::Stage /*any*/) { return Finish::Stage::without_coordinator; }

struct FieldRange {
  int low = 0;
  int high = INT_MAX / 2;  // so that counting on from it cannot overflow
};

// An `int` of one name has the same range in every message. Its default, such as `unstated`, is allowed as well.
template <class Owner>
constexpr FieldRange range_of(std::string_view name) {
  const auto is_among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::find(names, name) != names.end();
  };
  // Nonsense from a worker must not cost its node the session.
  if (std::same_as<Owner, StackFrame> || std::same_as<Owner, Wait> || std::same_as<Owner, GroupProgress>)
    return {INT_MIN, INT_MAX};
  if (name.ends_with("port")) return {0, 65535};
  if (is_among({"nodes", "min_nodes", "max_nodes", "node_count"})) return {1, world_size_limit};
  if (is_among({"workers", "min_workers", "max_workers", "world_size", "role_size"})) return {1, world_size_limit};
  if (name == "node_rank") return {unstated, world_size_limit};
  if (name.ends_with("rank") || is_among({"to", "from", "other_nodes"})) return {0, world_size_limit};
  if (is_among({"signal", "request"})) return {1, NSIG - 1};
  if (name.ends_with("code")) return {0, 255};
  if (is_among({"max_restarts", "scheduler_order"})) return {0, INT_MAX};
  return {};
}

// What no single field shows.
constexpr bool is_consistent(const auto& /*value*/) { return true; }
inline bool is_consistent(const Bounds& bounds) { return bounds.min_nodes <= bounds.max_nodes; }
inline bool is_consistent(const Hello& hello) { return hello.node_rank < hello.bounds.max_nodes; }
// A suspect must not pass for a success.
inline bool is_consistent(const Finding& finding) {
  return finding.cause != Cause::none && (finding.exit_code != 0 || finding.signal != 0);
}
inline bool is_consistent(const Start& start) {
  long workers = 0;
  for (const Run& run : start.layout) workers += long{run.nodes} * run.workers;
  return workers <= world_size_limit && start.place.node_rank != unstated && start.store_node < start.node_count;
}
inline bool is_consistent(const ClusterState& state) {
  return std::max({state.voters.size(), state.old_voters.size(), state.job_state.sampled_nodes.size()}) <= 64;
}

}  // namespace idistrun::membership

#undef IDIST_FIELDS
