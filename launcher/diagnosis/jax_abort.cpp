#include "launcher/diagnosis/jax_abort.hpp"

#include <algorithm>
#include <charconv>
#include <string_view>

namespace idistrun::diagnosis {
namespace {

constexpr std::string_view abort_sign = "Terminating process because the JAX distributed service detected fatal errors";

// Takes `rest` up to the end of the first number behind `sign`.
std::optional<int> take_number(std::string_view& rest, std::string_view sign) {
  const std::size_t digits = rest.find_first_of("0123456789", rest.find(sign));
  if (digits == std::string_view::npos) return std::nullopt;
  int number = 0;
  const auto [end, error] = std::from_chars(rest.data() + digits, rest.data() + rest.size(), number);
  rest.remove_prefix(end - rest.data());
  return error == std::errc() ? std::optional(number) : std::nullopt;
}

// It is on the smaller side, and in a tie the one that has left.
std::optional<StrayRank> stray_in(std::string_view text) {
  if (text.find("Shutdown barrier has failed") == std::string_view::npos) return std::nullopt;
  const auto arrived = take_number(text, "tasks that reached the barrier:");
  const auto all = take_number(text, "/");
  const auto first = take_number(text, "The first task at the barrier:");
  const auto late = take_number(text, "timed out task names:");
  if (!arrived || !all || !first || !late) return std::nullopt;
  return *arrived <= *all - *arrived ? StrayRank{*first, true} : StrayRank{*late, false};
}

}  // namespace

std::optional<JaxAbort> read_jax_abort(std::span<const std::string> lines) {
  const auto first =
      std::ranges::find_if(lines, [](const std::string& line) { return line.find(abort_sign) != std::string::npos; });
  if (first == lines.end()) return std::nullopt;
  const auto is_detail = [](const std::string& line) {
    return line.starts_with("RPC: ") || line.starts_with("===") || line.starts_with("***") ||
           line.starts_with(" [type.");
  };
  JaxAbort abort{.lines = {first, std::find_if(first + 1, lines.end(), is_detail)}};
  constexpr std::string_view status = "absl::Status: ";
  if (const auto at = first->find(status); at != std::string::npos) {
    abort.lines.front() = "JAX ended it: " + first->substr(at + status.size());
  }
  std::string text;
  for (const std::string& line : abort.lines) text += line + "\n";
  abort.timed_out =
      text.find("DEADLINE_EXCEEDED") != std::string::npos || text.find("sending heartbeats") != std::string::npos;
  abort.stray = stray_in(text);
  return abort;
}

}  // namespace idistrun::diagnosis
