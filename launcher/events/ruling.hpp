// Joins membership, which carries evidence and verdicts as opaque text, to diagnosis, which reads and writes them.
#pragma once

#include <optional>
#include <string>

#include "rendezvous/protocol/judge.hpp"

namespace idistrun::events {

membership::Ruling rule(const membership::Ending& ending);

struct Blame {
  std::string host;
  std::optional<int> rank;
  std::string error_file;  // the culprit's record in torchrun's format; empty if it left none
};

Blame blame_in(const membership::Finish& result);

}  // namespace idistrun::events
