#include "launcher/report/labels.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "launcher/report/wording.hpp"

namespace idistrun::report {
namespace {

constexpr std::size_t nodes_at_a_glance = 16;

// In the order of LoggedCause::Kind.
constexpr std::array<std::pair<std::string_view, std::string_view>, 7> cause_labels{{
    {"Worker failed", "failure"},
    {"Hang", "hang"},
    {"Node lost", "lost"},
    {"Node left", "left"},
    {"Node joined", "joined"},
    {"Stopped", "stop"},
    {"Other", "other"},
}};

}  // namespace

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
