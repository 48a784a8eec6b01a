// Each message's fields and their ranges, listed once for both writing and reading. For codec.cpp only.
#pragma once

#include <array>
#include <climits>
#include <csignal>

#include "rendezvous/protocol/messages.hpp"

namespace idistrun::net::wire {

using namespace membership;

inline constexpr int most = world_size_limit;
inline constexpr int count_limit = INT_MAX / 2;  // so that counting on from it cannot overflow
inline constexpr int port_limit = 65535;

// In the order of Message's alternatives.
inline constexpr std::array types{"hello",  "resume", "welcome",   "dismissed", "goodbye",     "watch",   "ping",
                                  "pong",   "note",   "canvass",   "ballot",    "redirect",    "invite",  "merge",
                                  "failed", "done",   "interrupt", "notify",    "acknowledge", "waiting", "charter",
                                  "start",  "stop",   "released",  "finish"};
static_assert(types.size() == std::variant_size_v<Message>);

void fields(Dismissed& /*m*/, auto& /*field*/) {}
void fields(Released& /*m*/, auto& /*field*/) {}
void fields(Contact& m, auto& field) {
  field("id", m.id);
  field("host", m.host);
  field("address", m.address);
  field("port", m.port, 0, port_limit);
}
void fields(Bounds& m, auto& field) {
  field("min_nodes", m.min_nodes, 1, most);
  field("max_nodes", m.max_nodes, m.min_nodes, most);
  field("is_elastic", m.is_elastic);
  field("min_workers", m.min_workers, 1, most);
  field("max_workers", m.max_workers, 1, most);
}
void fields(LastGeneration& m, auto& field) {
  field("generation", m.generation, unstated, count_limit);
  field("node_rank", m.node_rank, unstated, most);
  field("node_count", m.node_count, 0, most);
}
void fields(Hello& m, auto& field) {
  field("id", m.id);
  field("bounds", m.bounds);
  field("node_timeout", m.node_timeout);
  field("run_id", m.run_id);
  field("role", m.role);
  field("program", m.program);
  field("host", m.host);
  field("workers", m.workers, 1, most);
  field("node_rank", m.node_rank, unstated, m.bounds.max_nodes - 1);
  field("insists", m.insists);
  field("scheduler_order", m.scheduler_order, unstated, INT_MAX);
  field("advertised_address", m.advertised_address);
  field("door", m.peer_port, 0, port_limit);
  field("can_run", m.can_run);
  field("job", m.job);
  field("epoch", m.term, 0, count_limit);
  field("tenure", m.last_generation);
  field("is_leaving", m.is_leaving);
  field("is_working", m.is_working);
  field("had_pause_signal", m.had_pause_signal);
  field("wants_pause", m.wants_pause);
  field("has_finished", m.has_finished);
  field("twin_generation", m.twin_generation, unstated, count_limit);
}
void fields(Resume& m, auto& field) {
  field("id", m.id);
  field("attempt", m.attempt, 0, count_limit);
  field("received", m.received);
}
void fields(Welcome& m, auto& field) {
  field("door", m.peer_port, 0, port_limit);
  field("id", m.id);
  field("host", m.host);
  field("epoch", m.term, 0, count_limit);
  field("received", m.received);
  field("sent", m.sent);
}
void fields(Goodbye& m, auto& field) {
  field("gone", m.gone);
  field("job", m.job);
  field("succeeded", m.succeeded, unstated, count_limit);
}
void fields(Watch& m, auto& field) {
  field("from", m.from);
  field("to", m.to);
}
void fields(Ping& m, auto& field) {
  field("sent", m.sent);
  field("echo", m.echo);
  field("received", m.received);
}
void fields(Pong& m, auto& field) {
  field("sent", m.sent);
  field("echo", m.echo);
  field("received", m.received);
  field("age", m.age);
}
void fields(Note& m, auto& field) {
  field("to", m.to, Note::everyone, most);
  field("text", m.text);
  field("from", m.from, 0, most);
  field("topic", m.topic, Note::Topic::inspection, Note::Topic::store);
  field("generation", m.generation, 0, count_limit);
}
void fields(VoteRequest& m, auto& field) {
  field("candidate", m.candidate);
  field("job", m.job);
  field("epoch", m.term, 0, count_limit);
  field("charter_epoch", m.state_term, 0, count_limit);
  field("charter_index", m.state_index, 0, count_limit);
  field("binding", m.binding);
}
void fields(VoteResponse& m, auto& field) {
  field("voter", m.voter);
  field("epoch", m.term, 0, count_limit);
  field("granted", m.granted);
  field("quiet", m.quiet);
}
void fields(Redirect& m, auto& field) { field("coordinator", m.coordinator); }
void fields(Invite& m, auto& field) {
  field("coordinator", m.coordinator);
  field("precedence", m.precedence, Invite::started, Invite::lowest);
  field("terms", m.terms);
}
void fields(Merge& m, auto& field) {
  field("job", m.job);
  field("coordinator", m.coordinator);
}
void fields(Failed& m, auto& field) {
  field("generation", m.generation, 0, count_limit);
  field("certain", m.certain);
}
void fields(Done& m, auto& field) {
  field("generation", m.generation, 0, count_limit);
  field("evidence", m.evidence);
  field("lingers", m.lingers);
  field("has_finished", m.has_finished);
}
void fields(Interrupt& m, auto& field) {
  field("signal", m.signal, 1, NSIG - 1);
  field("delivered", m.delivered);
  field("time_limit", m.time_limit);
  field("leaves", m.leaves);
}
void fields(Notify& m, auto& field) {
  field("signal", m.signal, 1, NSIG - 1);
  field("delivered", m.delivered);
}
void fields(Acknowledge& m, auto& field) { field("index", m.index, 0, count_limit); }
void fields(Waiting& m, auto& field) {
  field("status", m.status);
  field("what", m.what, Waiting::For::first_generation, Waiting::For::vacancy);
  field("left", m.left);
}
void fields(SampledNode& m, auto& field) {
  field("contact", m.contact);
  field("node_rank", m.node_rank, 0, most);
  field("has_finished", m.has_finished);
}
void fields(JobState& m, auto& field) {
  field("witnesses", m.sampled_nodes);
  field("generation", m.generation, unstated, count_limit);
  field("node_count", m.node_count, 0, most);
  field("restarts", m.restarts, 0, count_limit);
  field("other_nodes", m.other_nodes, 0, most);
  field("regroupings", m.regroupings, 0, count_limit);
  field("max_restarts", m.max_restarts, 0, INT_MAX);
  field("serves_store", m.serves_store);
  field("is_over", m.is_over);
  field("has_succeeded", m.has_succeeded);
  field("reason", m.reason);
}
void fields(ClusterState& m, auto& field) {
  field("job", m.job);
  field("epoch", m.term, 0, count_limit);
  field("index", m.index, 0, count_limit);
  field("holder", m.holder);
  field("standing", m.job_state);
  field("council", m.voters);
  field("former", m.former);
}
void fields(NodeAssignment& m, auto& field) {
  field("host", m.host);
  field("node_rank", m.node_rank, unstated, most);
  field("first_rank", m.first_rank, 0, most);
  field("workers", m.workers, 1, most);
}
void fields(Run& m, auto& field) {
  field("nodes", m.nodes, 1, most);
  field("workers", m.workers, 1, most);
}
void fields(Start& m, auto& field) {
  field("generation", m.generation, 0, count_limit);
  field("restarts", m.restarts, 0, count_limit);
  field("max_restarts", m.max_restarts, 0, INT_MAX);
  field("node_count", m.node_count, 1, most);
  field("world_size", m.world_size, 1, most);
  field("role_first_rank", m.role_first_rank, 0, most);
  field("role_size", m.role_size, 1, most);
  field("layout", m.layout);
  field("place", m.place);
  field("coordinator", m.coordinator);
  field("serves_store", m.serves_store);
  field("store_port", m.store_port, 0, port_limit);
  field("coordinator_address", m.coordinator_address);
  field("store_node", m.store_node, 0, m.node_count - 1);
  field("seen_address", m.seen_address);
  field("reached_address", m.reached_address);
  field("reason", m.reason);
  field("is_regrouping", m.is_regrouping);
  field("repeats_pause_signal", m.repeats_pause_signal);
}
void fields(Stop& m, auto& field) {
  field("generation", m.generation, 0, count_limit);
  field("signal", m.signal, 1, NSIG - 1);
  field("delivered", m.delivered);
  field("is_last", m.is_last);
}
void fields(Finish& m, auto& field) {
  field("code", m.code, 0, 255);
  field("verdict", m.verdict);
  field("details", m.details);
  field("node_only", m.node_only);
}

}  // namespace idistrun::net::wire
