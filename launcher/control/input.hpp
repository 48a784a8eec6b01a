// How stdin reaches workers that cannot share it, so that no more of it is taken than they read.
//
// The source looks at its stdin without taking from it, and sends what it sees. Each node that has readers says how far
// they have come, and the source takes only as much as the furthest has read. Each generation's input starts at offset
// 0, with what the last one left.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "launcher/control/frames.hpp"

namespace idistrun::control {

// The most that is sent ahead of the slowest reader. So input never blocks a node's connection, and signals pass.
inline constexpr std::size_t input_window = std::size_t{1} << 20;

struct Input {
  int generation = 0;
  std::string bytes;  // empty at the end
};

// How much one node's readers have read. The first of a generation asks for its input.
struct InputProgress {
  int generation = 0;
  int nodes = 1;  // that have readers
  std::uint64_t furthest = 0;
  std::optional<std::uint64_t> slowest;  // of those that can still read

  bool operator==(const InputProgress&) const = default;
};

Frame as_frame(const Input& input);
// Throws BadFrame.
Input decode_input(std::string_view payload);

std::string encode(const InputProgress& progress);
std::optional<InputProgress> decode_progress(const std::string& text);

}  // namespace idistrun::control
