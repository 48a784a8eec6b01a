#include "launcher/inspect/survey.hpp"

#include <utility>

#include "launcher/diagnosis/clock_offset.hpp"
#include "rendezvous/protocol/codec.hpp"

namespace idistrun::inspect {
namespace {

constexpr std::size_t rounds_limit = 16;
constexpr std::size_t response_size_limit = std::size_t{256} << 10;  // well within a frame
constexpr std::chrono::seconds survey_timeout{5};

std::int64_t wall_microseconds() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

// A node whose clock is a few milliseconds ahead would else come late to every collective.
void correct_clock(LocalRanks::States& states, std::int64_t offset) {
  for (diagnosis::RankState& state : states) {
    for (diagnosis::GroupProgress& group : state.said.groups) {
      for (std::int64_t& arrival : group.arrivals) arrival = diagnosis::time_between(offset, arrival);
    }
  }
}

}  // namespace

Survey::Survey(const boost::asio::any_io_executor& executor, LocalRanks& local, SendNote send)
    : local_(local), send_(std::move(send)), alarm_(executor, [this] { on_alarm(); }) {}

void Survey::begin(const job::RankAssignment& assignment) {
  assignment_ = assignment;
  for (const auto& [_, round] : std::exchange(rounds_, {})) round.done({});
}

void Survey::ask(const membership::SurveyScope& scope, Done done) {
  if (rounds_.size() == rounds_limit) return done({});
  const int number = next_round_++;
  Round& round =
      rounds_[number] = {std::move(done), net::Alarm::Time::clock::now() + survey_timeout, wall_microseconds()};
  for (int node = 0; node < std::ssize(assignment_.node_sizes); ++node) {
    for (int i = 0; i < assignment_.node_sizes[node]; ++i) round.job.push_back({.rank = round.missing++, .node = node});
  }
  alarm_.set(rounds_.begin()->second.deadline);
  // Not through the coordinator, which may be the node that is silent.
  local_.look(scope,
              [this, number](LocalRanks::States states) { take(number, assignment_.node_rank, std::move(states)); });
  if (assignment_.node_count > 1) send_({.body = membership::SurveyRequest{number, scope}});
}

void Survey::hear(const membership::Note& note) {
  if (const auto* request = std::get_if<membership::SurveyRequest>(&note.body);
      request && note.from != assignment_.node_rank) {
    local_.look(request->scope, std::bind_front(&Survey::reply, this, note.from, request->round, wall_microseconds()));
  } else if (const auto* response = std::get_if<membership::SurveyResponse>(&note.body)) {
    const auto round = rounds_.find(response->round);
    if (round == rounds_.end()) return;
    LocalRanks::States states = response->ranks;
    correct_clock(states, diagnosis::clock_offset(
                              {round->second.asked_at, response->heard_at, response->sent_at, wall_microseconds()}));
    take(response->round, note.from, std::move(states));
  }
}

void Survey::reply(int to, int round, std::int64_t heard_at, LocalRanks::States states) {
  LocalRanks::States batch;
  std::size_t used = 0;
  const auto flush = [&] {
    send_({to, membership::SurveyResponse{round, heard_at, wall_microseconds(), std::exchange(batch, {})}});
    used = 0;
  };
  for (diagnosis::RankState& state : states) {
    const std::size_t size = encode(membership::Note{.body = membership::SurveyResponse{.ranks = {state}}}).size();
    if (size > response_size_limit) state.said = {};
    if (used + size > response_size_limit) flush();
    batch.push_back(std::move(state));
    used += size;
  }
  flush();
}

void Survey::take(int round, int node, LocalRanks::States states) {
  const auto found = rounds_.find(round);
  if (found == rounds_.end()) return;
  auto& ranks = found->second.job;
  for (diagnosis::RankState& state : states) {
    if (state.rank < 0 || state.rank >= std::ssize(ranks) || ranks[state.rank].node != node) continue;
    if (ranks[state.rank].condition == diagnosis::Condition::unreachable) --found->second.missing;
    state.node = node;
    ranks[state.rank] = std::move(state);
  }
  if (found->second.missing <= 0) finish(round);
}

void Survey::finish(int round) {
  const Round ended = std::move(rounds_.extract(round).mapped());
  alarm_.set(rounds_.empty() ? std::nullopt : std::optional(rounds_.begin()->second.deadline));
  ended.done(ended.job);
}

void Survey::on_alarm() {
  const auto now = net::Alarm::Time::clock::now();
  while (!rounds_.empty() && rounds_.begin()->second.deadline <= now) finish(rounds_.begin()->first);
  if (!rounds_.empty()) alarm_.set(rounds_.begin()->second.deadline);
}

}  // namespace idistrun::inspect
