// The words here are those of logs from before the field `cause`, so they stay when the launcher's messages change.
#include <charconv>
#include <optional>
#include <string_view>

#include "launcher/events/log_line.hpp"

namespace idistrun::events {
namespace {

using CauseKind = LoggedCause::Kind;

bool skip(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

std::string_view take_word(std::string_view& text, const char* ends = " ") {
  const std::string_view word = text.substr(0, text.find_first_of(ends));
  text.remove_prefix(word.size());
  return word;
}

double stall_in(std::string_view line) {
  for (const std::string_view lead : {" waited ", " silent for ", " has not ended in "}) {
    const std::size_t at = line.rfind(lead);
    if (at == std::string_view::npos) continue;
    double seconds = 0;
    const char* end = std::from_chars(line.begin() + at + lead.size(), line.end(), seconds).ptr;
    if (std::string_view(end, line.end()).starts_with(" s") && seconds > 0 && seconds < 1e9) return seconds;
  }
  return 0;
}

// `line` is such as "3 on n1 (pid 9) exited", or "0-3 have".
LoggedCause of_ranks(std::string_view line, bool is_hang) {
  LoggedCause cause;
  const std::string_view ranks = take_word(line);
  if (int rank = 0; std::from_chars(ranks.begin(), ranks.end(), rank).ec == std::errc()) cause.rank = rank;
  if (skip(line, " on ")) cause.node = take_word(line);
  if (skip(line, " (pid ")) take_word(line);
  cause.kind = is_hang || line.starts_with(" hung past ") ? CauseKind::hang : CauseKind::worker_failed;
  if (cause.kind == CauseKind::hang) cause.stall_seconds = stall_in(line);
  return cause;
}

LoggedCause of_node(std::string_view line) {
  if (skip(line, "lost the coordinator on "))
    return {.kind = CauseKind::node_lost, .node = std::string(take_word(line, ":")), .stall_seconds = stall_in(line)};
  if (skip(line, "node ")) {
    take_word(line);
    skip(line, " on ");
  }
  skip(line, "the coordinator on ");
  const std::string host(take_word(line, " ,"));
  if (skip(line, " (rank")) take_word(line, ")");
  if (!skip(line, ")")) skip(line, ", the coordinator,");
  if (line.starts_with(" was lost") || line.starts_with(" has been silent "))
    return {.kind = CauseKind::node_lost, .node = host, .stall_seconds = stall_in(line)};
  if (line == " could not start its workers") return {CauseKind::worker_failed, host};
  if (line == " has left") return {CauseKind::node_left, host};
  if (line == " has joined" || line.ends_with(" more have joined")) return {CauseKind::node_joined, host};
  return {};
}

// Only the first line counts: the rest is a worker's.
LoggedCause cause_in(std::string_view text) {
  std::string_view line = text.substr(0, text.find('\n'));
  skip(line, "root cause: ");
  const bool is_hang = skip(line, "hang: ");
  if (skip(line, "rank ") || skip(line, "ranks ")) return of_ranks(line, is_hang);
  if (skip(line, "the launcher on ")) return {CauseKind::stopped, std::string(take_word(line))};
  for (const char* lead : {"the time limit ", "--time-limit ran out ", "stopped on request", "interrupted "}) {
    if (line.starts_with(lead)) return {CauseKind::stopped};
  }
  return of_node(line);
}

// From "restart 1 of 3: REASON" or "generation 2 regroups with 4 nodes: REASON".
std::optional<std::string_view> reason_in(std::string_view warning) {
  const std::string_view lead = take_word(warning, ":");
  const bool matches = (lead.starts_with("restart ") && lead.find(" of ") != std::string_view::npos) ||
                       (lead.starts_with("generation ") && lead.find(" regroups ") != std::string_view::npos);
  return matches && skip(warning, ": ") ? std::optional(warning) : std::nullopt;
}

}  // namespace

void LogMigration::apply(LogLine& line) {
  if (line.has_cause || !line.body) return;
  if (auto* warning = std::get_if<Warned>(&*line.body)) {
    const auto reason = reason_in(warning->text);
    if (reason) last_reason_[{line.host, line.run_id}] = *reason;
    warning->announces_generation = reason.has_value();
    warning->cause = cause_in(reason.value_or(warning->text));
  } else if (auto* start = std::get_if<GenerationStarted>(&*line.body)) {
    if (start->reason.empty() && start->generation > 0) start->reason = last_reason_[{line.host, line.run_id}];
    start->cause = cause_in(start->reason);
  } else if (auto* verdict = std::get_if<Finished>(&*line.body)) {
    verdict->cause = cause_in(verdict->text);
    verdict->left_job = verdict->text.starts_with("this node has left the job");
  }
}

}  // namespace idistrun::events
