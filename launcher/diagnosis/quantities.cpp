#include "launcher/diagnosis/quantities.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace idistrun::diagnosis {

std::string counted(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string size_text(std::int64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? fmt::format("{:.0f} MiB", mebibytes) : fmt::format("{:.1f} GiB", mebibytes / 1024);
}

std::string time_text(double seconds) {
  return fmt::format("{:g} s", seconds < 10 ? std::floor(seconds * 10) / 10 : std::floor(seconds));
}

std::string rate_text(double rate) {
  if (rate > 0 && rate < 1) return time_text(1 / rate) + " each";
  return fmt::format("{:.{}f}/s", rate, rate < 100 ? 1 : 0);
}

std::string rank_list(std::vector<int> ranks) {
  constexpr std::size_t ranges_shown = 32;
  std::ranges::sort(ranks);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, ranges = 0; first < ranks.size(); ++ranges) {
    if (ranges == ranges_shown) return text + fmt::format(" and {} more", ranks.size() - first);
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += fmt::format("{}{}", first == 0 ? "" : ",", ranks[first]);
    if (last > first) text += fmt::format("-{}", ranks[last]);
    first = last + 1;
  }
  return text;
}

}  // namespace idistrun::diagnosis
