#include "launcher/diagnosis/straggler.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <utility>

#include "launcher/diagnosis/quantities.hpp"

namespace idistrun::diagnosis {
namespace {

constexpr int least_collectives = 6;
constexpr int least_samples = 3;
constexpr int surveys_per_window = 6;
constexpr int collectives_per_outlier = 20;
// A smaller lead is within the noise of scheduling, and of the nodes' clocks.
constexpr double least_lateness = 0.002;

struct Interval {
  double from = 0;
  double to = 0;

  double length() const { return to - from; }
};

// Calls overlap, as those of DDP's buckets do, and no moment may count twice.
std::vector<Interval> merged(std::vector<Interval> intervals) {
  std::ranges::sort(intervals, {}, &Interval::from);
  std::vector<Interval> apart;
  for (const Interval& each : intervals) {
    if (apart.empty() || each.from > apart.back().to) apart.push_back(each);
    apart.back().to = std::max(apart.back().to, each.to);
  }
  return apart;
}

double total_length(const std::vector<Interval>& intervals) {
  double sum = 0;
  for (const Interval& each : intervals) sum += each.length();
  return sum;
}

struct Arrivals {
  int collectives = 0;
  std::vector<Interval> late;
  std::vector<Interval> waiting;
};

using Attendance = std::vector<std::pair<int, const GroupProgress*>>;

// Against the median, so that the ranks of a slow node do not cover for each other.
void add_arrivals(const Attendance& members, double after, std::vector<Arrivals>& ranks, Interval& span) {
  std::int64_t first = 1, last = std::numeric_limits<std::int64_t>::max();
  for (const auto& [_, progress] : members) {
    if (progress->entered <= 0) return;
    first = std::max(first, progress->entered - std::ssize(progress->arrivals) + 1);
    last = std::min(last, progress->entered);
  }
  std::vector<double> times, sorted;
  for (std::int64_t number = last; number >= first; --number) {
    times.clear();
    for (const auto& [_, progress] : members)
      times.push_back(static_cast<double>(progress->arrivals.rbegin()[progress->entered - number]) / 1e6);
    std::ranges::sort(sorted = times);
    const double median = sorted[(sorted.size() - 1) / 2], complete = sorted.back();
    span.from = std::min(span.from, complete <= after ? after : sorted.front());
    if (complete <= after) return;
    span.to = std::max(span.to, complete);
    for (std::size_t at = 0; at < members.size(); ++at) {
      Arrivals& rank = ranks[members[at].first];
      ++rank.collectives;
      if (times[at] - median >= least_lateness) rank.late.push_back({median, times[at]});
      rank.waiting.push_back({times[at], complete});
    }
  }
}

// A rank that only passes on a delay, or that is late as often as early, waits as long as it is waited for.
DelaySample::Rank balance_of(const Arrivals& arrivals) {
  std::vector<Interval> late = merged(arrivals.late);
  if (late.empty()) return {};
  const double all = total_length(late), waited = total_length(merged(arrivals.waiting));
  const double mean = all / static_cast<double>(late.size());
  const double first_late =
      std::ranges::find_if(late, [&](const Interval& each) { return each.length() >= mean / 2; })->from;
  std::ranges::sort(late, {}, &Interval::length);
  late.resize(late.size() - std::min<std::size_t>(late.size(), 1 + arrivals.collectives / collectives_per_outlier));
  return {all - waited, total_length(late) - waited, first_late};
}

bool is_slow(const DelaySample& sample, int rank) {
  const double least = least_straggler_share * (sample.end - sample.begin);
  return sample.ranks[rank].lost >= least && sample.ranks[rank].steadily_lost >= least / 2;
}

}  // namespace

std::optional<DelaySample> sample_delays(const Snapshot& job, double after) {
  std::map<std::string, Attendance> groups;
  for (const RankState& state : job) {
    if (!state.answered) continue;
    for (const GroupProgress& group : state.said.groups) groups[group.id()].emplace_back(state.rank, &group);
  }
  std::vector<Arrivals> ranks(job.size());
  Interval span{std::numeric_limits<double>::max(), 0};
  for (const auto& [_, members] : groups) {
    if (members.size() < 2 || std::ssize(members) != members.front().second->size) continue;
    add_arrivals(members, after, ranks, span);
  }
  const auto has_enough = [](const Arrivals& rank) { return rank.collectives >= least_collectives; };
  if (std::ranges::none_of(ranks, has_enough) || span.length() <= 0) return std::nullopt;
  DelaySample sample{span.from, span.to};
  for (const Arrivals& rank : ranks) sample.ranks.push_back(balance_of(rank));
  return sample;
}

void StragglerTrail::follow(const DelaySample& sample) {
  if (suspect_) {
    const bool had_missed = std::exchange(suspect_->has_missed, !is_slow(sample, suspect_->rank));
    // Only one that has shown itself before is forgiven a sample.
    if (suspect_->has_missed && (had_missed || suspect_->samples < 2)) suspect_.reset();
  }
  if (!suspect_) {
    const auto worst = std::ranges::max_element(sample.ranks, {}, &DelaySample::Rank::steadily_lost);
    const int rank = static_cast<int>(worst - sample.ranks.begin());
    if (!is_slow(sample, rank)) return;
    suspect_ = {.rank = rank, .since = worst->first_late};
  }
  suspect_->lost += std::max(sample.ranks[suspect_->rank].lost, 0.0);
  suspect_->sampled += sample.end - std::max(sample.begin, suspect_->since);
  suspect_->samples += suspect_->has_missed ? 0 : 1;
}

std::optional<StragglerTrail::Straggler> StragglerTrail::take(const Snapshot& job) {
  const auto sample = sample_delays(job, sampled_until_);
  // A stop is a matter for hang reports. Slow steps need this long to make up a sample.
  empty_surveys_ = sample ? 0 : empty_surveys_ + 1;
  if (empty_surveys_ > 3 * surveys_per_window) suspect_.reset();
  if (!sample) return std::nullopt;
  sampled_until_ = sample->end;
  follow(*sample);
  if (!suspect_ || suspect_->has_missed || suspect_->samples < least_samples) return std::nullopt;
  const double lasted = sample->end - suspect_->since, share = std::min(suspect_->lost / suspect_->sampled, 1.0);
  if (lasted < window_ || share < least_straggler_share) return std::nullopt;

  const bool is_news = lasted >= 2 * suspect_->reported;
  if (is_news) suspect_->reported = lasted;
  const RankState& state = job[suspect_->rank];
  return Straggler{{.kind = membership::Reason::Kind::straggler,
                    .host = state.host,
                    .rank = state.rank,
                    .text = fmt::format("straggler: rank {} on {} has kept the others waiting for {}, which has cost "
                                        "the job {:.0f}% of that time",
                                        state.rank, state.host, time_text(lasted), 100 * share)},
                   is_news};
}

std::optional<double> StragglerTrail::next_survey() const {
  if (!suspect_) return std::nullopt;
  if (suspect_->reported > 0) return window_;
  const double usual = window_ / surveys_per_window, left = suspect_->since + window_ - sampled_until_;
  return empty_surveys_ > 0 ? usual : std::clamp(left + usual / 10, usual / 4, usual);
}

}  // namespace idistrun::diagnosis
