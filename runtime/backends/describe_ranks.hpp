// A list of ranks as messages give it: "rank 3", "ranks 0-2,5".
#pragma once

#include <span>
#include <string>

namespace idist::detail {

inline std::string describe_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text.append(first == 0 ? "" : ",").append(std::to_string(ranks[first]));
    if (last > first) text.append("-").append(std::to_string(ranks[last]));
  }
  return text;
}

}  // namespace idist::detail
