#include "launcher/report/cause.hpp"

#include <algorithm>
#include <charconv>

#include "launcher/report/wording.hpp"

namespace idistrun::report {
namespace {

using Kind = Cause::Kind;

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

Seconds stall_in(std::string_view line) {
  for (const std::string_view lead : {" waited ", " silent for ", " has not ended in "}) {
    const std::size_t at = line.rfind(lead);
    if (at == std::string_view::npos) continue;
    double seconds = 0;
    const char* end = std::from_chars(line.begin() + at + lead.size(), line.end(), seconds).ptr;
    if (std::string_view(end, line.end()).starts_with(" s") && seconds > 0 && seconds < 1e9) return Seconds(seconds);
  }
  return {};
}

// `line` is such as "3 on n1 (pid 9) exited", or "0-3 have".
Cause of_ranks(std::string_view line, bool is_hang) {
  Cause cause;
  const std::string_view ranks = take_word(line);
  if (int rank = 0; std::from_chars(ranks.begin(), ranks.end(), rank).ec == std::errc()) cause.rank = rank;
  if (skip(line, " on ")) cause.host = take_word(line);
  if (skip(line, " (pid ")) take_word(line);
  cause.kind = is_hang || line.starts_with(" hung past ") ? Kind::hang : Kind::failure;
  if (cause.kind == Kind::hang) cause.stall = stall_in(line);
  return cause;
}

Cause of_node(std::string_view line) {
  if (skip(line, "lost the coordinator on "))
    return {.kind = Kind::lost_node, .host = take_word(line, ":"), .stall = stall_in(line)};
  if (skip(line, "node ")) {
    take_word(line);
    skip(line, " on ");
  }
  skip(line, "the coordinator on ");
  const std::string_view host = take_word(line, " ,");
  if (skip(line, " (rank")) take_word(line, ")");
  if (!skip(line, ")")) skip(line, ", the coordinator,");
  if (line.starts_with(" was lost") || line.starts_with(" has been silent "))
    return {.kind = Kind::lost_node, .host = host, .stall = stall_in(line)};
  if (line == " could not start its workers") return {Kind::failure, host};
  if (line == " has left") return {Kind::left_node, host};
  if (line == " has joined" || line.ends_with(" more have joined")) return {Kind::new_node, host};
  return {};
}

}  // namespace

Cause cause_in(std::string_view text) {
  std::string_view line = first_line(text);
  skip(line, "root cause: ");
  const bool is_hang = skip(line, "hang: ");
  if (skip(line, "rank ") || skip(line, "ranks ")) return of_ranks(line, is_hang);
  if (skip(line, "the launcher on ")) return {Kind::stop, take_word(line)};
  if (line.starts_with("the time limit ") || line.starts_with("stopped on request") || line.starts_with("interrupted "))
    return {Kind::stop};
  return of_node(line);
}

}  // namespace idistrun::report
