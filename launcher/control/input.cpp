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

std::string encode(const Intake& intake) {
  return fmt::format("{} {} {} {}", intake.generation, intake.nodes, intake.furthest,
                     intake.slowest ? std::to_string(*intake.slowest) : "");
}

std::optional<Intake> decode_intake(const std::string& text) {
  std::istringstream fields(text);
  Intake intake;
  if (!(fields >> intake.generation >> intake.nodes >> intake.furthest)) return std::nullopt;
  if (std::uint64_t slowest = 0; fields >> slowest) intake.slowest = slowest;
  return intake;
}

}  // namespace idistrun::control
