#include "launcher/report/wording.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>

namespace idistrun::report {

std::string duration_text(Seconds duration) {
  const double seconds = std::clamp(duration.count(), 0.0, 1e15);
  if (seconds == 0) return "0 s";
  if (seconds < 0.000995) return fmt::format("{:.1f} ms", seconds * 1000);
  if (seconds < 0.9995) return fmt::format("{:.0f} ms", seconds * 1000);
  if (seconds < 59.95) return fmt::format("{:g} s", std::round(seconds * 10) / 10);
  const auto in_two_units = [&](double small_unit, int ratio, const char* large, const char* small) {
    const long long count = std::llround(seconds / small_unit);
    const std::string text = fmt::format("{} {}", count / ratio, large);
    return count % ratio == 0 ? text : fmt::format("{} {} {}", text, count % ratio, small);
  };
  if (seconds < 3599.5) return in_two_units(1, 60, "min", "s");
  return seconds < 86370 ? in_two_units(60, 60, "h", "min") : in_two_units(3600, 24, "d", "h");
}

std::string utc_text(Seconds time, const char* pattern) {
  const auto seconds = static_cast<std::time_t>(time.count());
  std::tm parts{};
  gmtime_r(&seconds, &parts);
  std::array<char, 64> text{};
  return {text.data(), std::strftime(text.data(), text.size(), pattern, &parts)};
}

std::string_view first_line(std::string_view text) { return text.substr(0, text.find('\n')); }

std::string shortened(std::string_view text, std::size_t bytes) {
  if (text.size() <= bytes) return std::string(text);
  while (bytes > 0 && (static_cast<unsigned char>(text[bytes]) & 0xc0) == 0x80) --bytes;
  return std::string(text.substr(0, bytes)) + "…";
}

}  // namespace idistrun::report
