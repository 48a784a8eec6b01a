// What is known from inside a worker, when it ends or is stopped. launcher/inspect gathers it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/diagnosis/rank_state.hpp"
#include "rendezvous/protocol/evidence.hpp"

namespace idistrun::diagnosis {

struct PythonException {
  struct Frame {
    std::string function;
    std::string file;
    int line = 0;
    std::string source;
  };

  std::string text;           // as Python prints it, with its type
  std::vector<Frame> frames;  // outermost first
};

struct UncaughtException {
  PythonException origin;               // the first of a chain
  std::optional<PythonException> last;  // if that is another
  std::int64_t microseconds = 0;        // since the epoch
  bool was_waiting = false;             // for other ranks
  bool ended_waiting = false;           // as `last` was
  bool was_caught = false;              // and raised again, so that it is older than its time says
};

// What launcher/hook/uncaught.py sends. Nothing if it is malformed.
std::optional<UncaughtException> parse_exception(std::string_view json);

struct Testimony {
  std::optional<UncaughtException> exception;
  std::string crash;  // what faulthandler wrote at a fatal signal
  RankState state;    // as last seen. Its `waited` counts only up to then.
  std::optional<membership::ToldStep> step;
};

}  // namespace idistrun::diagnosis
