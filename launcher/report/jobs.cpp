// Sorts launchers into jobs. The run id alone cannot: it is often `none`, and a job that is started again keeps it.
#include <algorithm>
#include <tuple>

#include "launcher/report/history.hpp"

namespace idistrun::report {
namespace {

using namespace std::chrono_literals;

// The nodes of a job log the start of a generation at one moment, but each by its own clock.
constexpr Seconds clock_tolerance = 10min;
// Of one run id, only so many are tried for each launcher.
constexpr std::size_t recent_jobs = 64;

class JobCandidate {
 public:
  explicit JobCandidate(const LauncherRun& first) : began_(first.began), last_event_(first.last_event) { add(first); }

  // How badly a launcher fits, or nothing if it cannot be of this job.
  std::optional<Seconds> distance(const LauncherRun& launcher) const {
    const Seconds apart = std::max({launcher.began - last_event_, began_ - launcher.last_event, Seconds()});
    const auto if_at_once = apart == Seconds() ? std::optional(apart) : std::nullopt;
    if (launcher.attempts.empty()) return if_at_once;
    const NodeAttempt& first = launcher.attempts.front();
    if (const auto same = generations_.find(first.generation); same != generations_.end()) {
      const Seconds offset = std::chrono::abs(first.began - same->second->began);
      const auto earlier = last_on_host_.find(launcher.host);
      const bool is_rerun = earlier != last_on_host_.end() && earlier->second->last_event < launcher.began &&
                            earlier->second->attempts.back().generation >= first.generation;
      const bool fits =
          first.nodes == same->second->nodes && !assignments_.contains({first.generation, first.node_rank});
      return fits && !is_rerun && offset <= clock_tolerance ? std::optional(offset) : std::nullopt;
    }
    const bool goes_on = !generations_.empty() && first.generation > generations_.rbegin()->first;
    return goes_on && (!is_over_ || if_at_once) ? std::optional(apart) : std::nullopt;
  }

  void add(const LauncherRun& launcher) {
    launchers.push_back(&launcher);
    began_ = std::min(began_, launcher.began);
    last_event_ = std::max(last_event_, launcher.last_event);
    if (launcher.attempts.empty()) return;
    last_on_host_[launcher.host] = &launcher;
    for (const NodeAttempt& attempt : launcher.attempts) {
      generations_.emplace(attempt.generation, &attempt);
      assignments_.emplace(attempt.generation, attempt.node_rank);
    }
    // Only a success is sure to have ended the job for every node.
    is_over_ = is_over_ || (launcher.verdict && launcher.verdict->text.empty());
  }

  Seconds began() const { return began_; }

  Launchers launchers;

 private:
  Seconds began_, last_event_;
  bool is_over_ = false;
  std::map<int, const NodeAttempt*> generations_;
  std::set<std::pair<int, int>> assignments_;
  std::map<std::string_view, const LauncherRun*> last_on_host_;
};

// Spares come last, since only their times can place them.
Launchers in_order_of_work(const std::deque<LauncherRun>& launchers) {
  std::map<std::tuple<std::string_view, std::string_view, Seconds>, const LauncherRun*> distinct;
  for (const LauncherRun& launcher : launchers) {
    const LauncherRun*& kept = distinct[{launcher.host, launcher.run_id, launcher.began}];
    if (!kept || kept->last_event < launcher.last_event) kept = &launcher;
  }
  Launchers order;
  order.reserve(distinct.size());
  for (const auto& [_, launcher] : distinct) order.push_back(launcher);
  std::ranges::stable_sort(order, {}, [](const LauncherRun* each) {
    return std::pair(each->attempts.empty(), each->attempts.empty() ? each->began : each->attempts.front().began);
  });
  return order;
}

}  // namespace

std::vector<Launchers> sort_into_jobs(const std::deque<LauncherRun>& launchers) {
  std::deque<JobCandidate> candidates;
  std::map<std::string_view, std::vector<JobCandidate*>> by_run_id;
  for (const LauncherRun* launcher : in_order_of_work(launchers)) {
    std::vector<JobCandidate*>& namesakes = by_run_id[launcher->run_id];
    JobCandidate* best = nullptr;
    Seconds least = Seconds::max();
    for (std::size_t i = namesakes.size() - std::min(namesakes.size(), recent_jobs); i < namesakes.size(); ++i) {
      if (const auto distance = namesakes[i]->distance(*launcher); distance && *distance <= least) {
        least = *distance;
        best = namesakes[i];
      }
    }
    best ? best->add(*launcher) : namesakes.push_back(&candidates.emplace_back(*launcher));
  }
  std::ranges::stable_sort(candidates, {}, &JobCandidate::began);
  std::vector<Launchers> jobs(candidates.size());
  std::ranges::transform(candidates, jobs.begin(), &JobCandidate::launchers);
  return jobs;
}

}  // namespace idistrun::report
