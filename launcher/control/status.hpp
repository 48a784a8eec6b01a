// How a remote launcher passes a call of --status or --stacks on to a node. The node reports `status_taken` at once,
// and then its answer, in `status_part`s and a last `status`. All three have the round as their code.
#pragma once

#include <cstddef>
#include <sstream>
#include <string>

#include "launcher/control/frames.hpp"

namespace idistrun::control {

inline constexpr std::size_t status_answer_limit = std::size_t{8} << 20;

struct StatusQuestion {
  int node = 0;  // srun copies each frame to every node
  int round = 0;
  bool stacks = false;

  bool operator==(const StatusQuestion&) const = default;
};

inline Frame as_frame(const StatusQuestion& question) {
  return {Frame::Kind::status,
          std::to_string(question.node) + " " + std::to_string(question.round) + (question.stacks ? " 1" : " 0")};
}

// Throws BadFrame.
inline StatusQuestion decode_question(const std::string& payload) {
  StatusQuestion question;
  std::istringstream fields(payload);
  if (!(fields >> question.node >> question.round >> question.stacks)) throw BadFrame();
  return question;
}

}  // namespace idistrun::control
