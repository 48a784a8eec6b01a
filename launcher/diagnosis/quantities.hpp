// Counts, sizes and sets of ranks, as every message words them.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace idistrun::diagnosis {

// Such as "1 node" or "2 nodes".
std::string counted(std::uint64_t count, std::string_view noun);

// Such as "412 MiB".
std::string size_text(std::int64_t bytes);

// Such as "2.5 s" or "130 s".
std::string time_text(double seconds);

// Of steps in a second. Such as "12.5/s", or "4.2 s each" if they are slower.
std::string rate_text(double rate);

inline std::chrono::milliseconds duration_of(double seconds) {
  return std::chrono::floor<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

// Such as "rank 3" or "ranks 0-4,6-15".
std::string rank_list(std::vector<int> ranks);

}  // namespace idistrun::diagnosis
