#include "launcher/control/input.hpp"

#include <fmt/format.h>

#include <climits>
#include <sstream>

#include "launcher/cli/text.hpp"

namespace idistrun::control {

Frame as_frame(const Input& input) {
  return {Frame::Kind::input, std::to_string(input.generation) + " " + input.bytes};
}

Input decode_input(std::string_view payload) {
  const std::size_t blank = payload.find(' ');
  const auto generation = cli::parse_integer(payload.substr(0, blank), 0, INT_MAX);
  if (blank == std::string_view::npos || !generation) throw BadFrame();
  return {*generation, std::string(payload.substr(blank + 1))};
}

std::string encode(const InputProgress& progress) {
  return fmt::format("{} {} {} {}", progress.generation, progress.nodes, progress.furthest,
                     progress.slowest ? std::to_string(*progress.slowest) : "");
}

std::optional<InputProgress> decode_progress(const std::string& text) {
  std::istringstream fields(text);
  InputProgress progress;
  if (!(fields >> progress.generation >> progress.nodes >> progress.furthest)) return std::nullopt;
  if (std::uint64_t slowest = 0; fields >> slowest) progress.slowest = slowest;
  return progress;
}

}  // namespace idistrun::control
