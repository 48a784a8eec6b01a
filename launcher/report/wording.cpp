#include "launcher/report/wording.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <numeric>

namespace idistrun::report {
namespace {

constexpr std::size_t nodes_at_a_glance = 16;

// In the order of LoggedCause::Kind.
constexpr std::array<std::pair<std::string_view, std::string_view>, 8> cause_labels{{
    {"Worker failed", "failure"},
    {"Hang", "hang"},
    {"Node lost", "lost"},
    {"Node left", "left"},
    {"Node joined", "joined"},
    {"Stopped", "stop"},
    {"Straggler", "hang"},
    {"Other", "other"},
}};

}  // namespace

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

bool goes_by_clock(const History& job) { return job.ended - job.began > std::chrono::minutes(10); }

std::string moment_text(const History& job, Seconds time) {
  if (!goes_by_clock(job)) return "+" + duration_text(time - job.began);
  return utc_text(time, job.ended - job.began > std::chrono::hours(12) ? "%b %d %H:%M:%S" : "%H:%M:%S");
}

std::string node_name(const NodeHistory& node) {
  return shortened(node.host, 100) + (node.twin == 1 ? "" : fmt::format(" ({})", node.twin));
}

std::vector<std::size_t> node_order(const History& job) {
  std::vector<std::size_t> order(job.nodes.size());
  std::iota(order.begin(), order.end(), 0);
  if (order.size() > nodes_at_a_glance)
    std::ranges::stable_sort(order, {}, [&](std::size_t index) { return -job.nodes[index].faults; });
  return order;
}

std::string_view cause_name(LoggedCause::Kind kind) { return cause_labels.at(static_cast<std::size_t>(kind)).first; }

std::string_view cause_class(LoggedCause::Kind kind) { return cause_labels.at(static_cast<std::size_t>(kind)).second; }

Markup cause_label(LoggedCause::Kind kind) {
  return markup(R"(<span class="label"><i class="mark {}"></i>{}</span>)", cause_class(kind), cause_name(kind));
}

}  // namespace idistrun::report
