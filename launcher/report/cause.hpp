// Reads the launcher's own words for why a generation ended. Only their first line counts: the rest is a worker's.
#pragma once

#include <optional>
#include <string_view>

#include "launcher/report/event_log.hpp"

namespace idistrun::report {

struct Cause {
  enum class Kind { failure, hang, lost_node, left_node, new_node, stop, other };

  Kind kind = Kind::other;
  std::string_view host;
  std::optional<int> rank;
  Seconds stall{};  // how long a hang or a silence had lasted

  bool is_fault() const { return kind <= Kind::lost_node; }
};

// Takes a generation's reason, a verdict or a warning. Words that it does not know give Kind::other.
Cause cause_in(std::string_view text);

}  // namespace idistrun::report
