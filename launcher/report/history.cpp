#include "launcher/report/history.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <tuple>

#include "launcher/report/wording.hpp"

namespace idistrun::report {
namespace {

using namespace std::chrono_literals;
using Next = GenerationHistory::Next;

constexpr Seconds at_one_time = 2s;

bool is_whole(const GenerationHistory& generation) { return generation.logged_nodes >= generation.first.nodes; }

// Leaves `stopped` at the first failure, or else at the last exit.
std::vector<GenerationHistory> gather_generations(const Launchers& launchers) {
  std::map<int, std::vector<const NodeAttempt*>> by_number;
  for (const LauncherRun* launcher : launchers) {
    for (const NodeAttempt& attempt : launcher->attempts) by_number[attempt.generation].push_back(&attempt);
  }
  std::vector<GenerationHistory> generations;
  for (const auto& [_, attempts] : by_number) {
    GenerationHistory generation{
        .first = *attempts[0], .logged_nodes = static_cast<int>(attempts.size()), .began = attempts[0]->began};
    Seconds first_failure = Seconds::max(), last_exit{};
    for (const NodeAttempt* attempt : attempts) {
      generation.began = std::min(generation.began, attempt->began);
      generation.ready = std::max(generation.ready, attempt->last_start);
      generation.is_running = generation.is_running || attempt->running > 0;
      if (generation.first.reason.empty() && !attempt->reason.empty()) generation.first = *attempt;
      first_failure = std::min(first_failure, attempt->first_failure.value_or(first_failure));
      if (attempt->running == 0) last_exit = std::max(last_exit, attempt->last_exit);
    }
    generation.stopped = first_failure != Seconds::max() || last_exit == Seconds() ? first_failure : last_exit;
    generations.push_back(generation);
  }
  return generations;
}

// A node that leaves, is refused or is cut off has a verdict of its own. The job's is that of its last generation.
std::optional<LoggedVerdict> verdict_of(const Launchers& launchers, const std::vector<GenerationHistory>& generations) {
  const LauncherRun* best = nullptr;
  const auto node_rank = [](const LauncherRun* each) {
    return each->attempts.empty() ? 0 : each->attempts.back().node_rank;
  };
  for (const LauncherRun* launcher : launchers) {
    if (!launcher->verdict) continue;
    if (!generations.empty() &&
        (launcher->attempts.empty() || launcher->attempts.back().generation != generations.back().first.generation ||
         launcher->verdict->left_job)) {
      continue;
    }
    if (!best || node_rank(launcher) < node_rank(best)) best = launcher;
  }
  return best ? best->verdict : std::nullopt;
}

std::vector<MergedRemark> gather_messages(const Launchers& launchers, const std::optional<LoggedVerdict>& verdict) {
  std::vector<MergedRemark> all;
  for (const LauncherRun* launcher : launchers) {
    for (const Remark& remark : launcher->remarks) all.push_back({remark, {launcher->host}});
    const auto& own = launcher->verdict;
    if (own && (!verdict || own->text != verdict->text)) all.push_back({*own, {launcher->host}, own->code});
  }
  std::ranges::stable_sort(all, {}, &MergedRemark::time);
  std::vector<MergedRemark> messages;
  std::map<std::string_view, std::size_t> latest;
  for (MergedRemark& message : all) {
    const auto [same, is_new] = latest.try_emplace(message.text);
    if (!is_new && message.time - messages[same->second].time <= at_one_time &&
        message.hosts[0] != messages[same->second].hosts[0]) {
      messages[same->second].hosts.push_back(message.hosts[0]);
    } else {
      same->second = messages.size();
      messages.push_back(std::move(message));
    }
  }
  return messages;
}

// Warnings date the start of a stall better than the exits do, which may have come from the workers' own timeouts.
// Going backwards, each that falls within the stall may lengthen it.
Seconds start_of_stall(const GenerationHistory& generation, const std::vector<MergedRemark>& messages) {
  const LoggedCause& cause = generation.cause;
  Seconds start = generation.stopped - Seconds(cause.stall_seconds);
  if (cause.kind != LoggedCause::Kind::hang && cause.kind != LoggedCause::Kind::node_lost) return start;
  const Seconds latest = std::min(generation.stopped + at_one_time, generation.ended);
  auto message = std::make_reverse_iterator(std::ranges::upper_bound(messages, latest, {}, &MergedRemark::time));
  for (; message != messages.rend() && message->time > std::max(start - at_one_time, generation.began); ++message) {
    if (message->cause.kind == cause.kind && message->cause.node == cause.node)
      start = std::min(message->time - Seconds(message->cause.stall_seconds), generation.stopped);
  }
  return start;
}

void link_generations(History& job) {
  for (auto each = job.generations.begin(); each != job.generations.end(); ++each) {
    const GenerationHistory* next = each + 1 == job.generations.end() ? nullptr : &each[1];
    each->ended = std::max(each->began, next ? next->began : job.ended);
    each->is_running = each->is_running && !next && !job.verdict;
    if (!next) {
      if (job.verdict) std::tie(each->reason, each->cause) = std::tie(job.verdict->text, job.verdict->cause);
    } else if (next->first.generation == each->first.generation + 1 || (is_whole(*each) && is_whole(*next))) {
      // A coordinator can take a number with it when it is lost.
      each->next_is = next->first.restarts > each->first.restarts ? Next::restart : Next::regrouping;
      each->reason = next->first.reason;
      each->cause = next->first.cause;
    } else {
      each->next_is = Next::not_logged;
    }
    each->stopped = each->is_running ? each->ended : std::min(each->stopped, each->ended);
    each->stopped = std::clamp(start_of_stall(*each, job.messages), each->began, each->ended);
  }
  for (std::size_t i = 0; i + 1 < job.generations.size(); ++i) {
    GenerationHistory &each = job.generations[i], &next = job.generations[i + 1];
    // Up to the next one's own stop at most, so that no moment counts twice.
    if (each.next_is != Next::not_logged)
      each.lost = std::max(std::min(next.ready, next.stopped) - each.stopped, Seconds());
  }
}

const NodeAttempt* attempt_in(const LauncherRun& launcher, int generation) {
  const auto found = std::ranges::lower_bound(launcher.attempts, generation, {}, &NodeAttempt::generation);
  return found != launcher.attempts.end() && found->generation == generation ? &*found : nullptr;
}

class NodeList {
 public:
  NodeList(std::vector<NodeHistory>& nodes, Launchers launchers) : nodes_(nodes) {
    std::ranges::stable_sort(launchers, {}, [](const LauncherRun* each) {
      const NodeAttempt first = each->attempts.empty() ? NodeAttempt() : each->attempts.front();
      return std::tuple(each->attempts.empty(), first.generation, first.node_rank);
    });
    for (const LauncherRun* launcher : launchers) {
      std::vector<std::size_t>& twins = by_host_[std::string(launcher->host)];
      const auto is_free = [&](std::size_t index) {
        return std::ranges::all_of(nodes_[index].launchers, [&](const LauncherRun* other) {
          return other->last_event < launcher->began || launcher->last_event < other->began;
        });
      };
      const auto vacant = std::ranges::find_if(twins, is_free);
      nodes_[vacant == twins.end() ? add(launcher->host) : *vacant].launchers.push_back(launcher);
    }
    for (NodeHistory& node : nodes_) std::ranges::sort(node.launchers, {}, &LauncherRun::began);
    for (const LauncherRun* launcher : launchers) {
      for (const std::string_view peer : launcher->peers) find(peer);
    }
  }

  // Among a host's twins, the one that had the rank, or else one whose workers were never seen to end.
  std::optional<std::size_t> find(std::string_view host, int generation = 0, std::optional<int> rank = {}) {
    if (host.empty()) return std::nullopt;
    const std::vector<std::size_t>& twins = by_host_[std::string(host)];
    if (twins.size() < 2) return twins.empty() ? add(host) : twins[0];
    for (const std::size_t index : twins) {
      for (const LauncherRun* launcher : nodes_[index].launchers) {
        const NodeAttempt* attempt = attempt_in(*launcher, generation);
        if (attempt && (rank ? attempt->has_rank(*rank) : attempt->running > 0)) return index;
      }
    }
    return std::nullopt;
  }

 private:
  std::size_t add(std::string_view host) {
    std::vector<std::size_t>& twins = by_host_[std::string(host)];
    nodes_.push_back({.host = std::string(host), .twin = static_cast<int>(twins.size()) + 1});
    return twins.emplace_back(nodes_.size() - 1);
  }

  std::vector<NodeHistory>& nodes_;
  std::map<std::string, std::vector<std::size_t>> by_host_;
};

void find_incidents(History& job, NodeList& nodes) {
  for (const GenerationHistory& each : job.generations) {
    if (each.reason.empty()) continue;
    const int number = each.first.generation;
    const auto node = nodes.find(each.cause.node, number, each.cause.rank);
    if (node && each.cause.is_fault()) ++job.nodes[*node].faults;
    job.incidents.push_back({each.stopped, each.cause, each.reason, node, number});
  }
  auto during = job.generations.begin();
  for (const MergedRemark& message : job.messages) {
    if (message.cause.kind != LoggedCause::Kind::hang || message.code || job.generations.empty()) continue;
    while (during + 1 != job.generations.end() && during->ended < message.time) ++during;
    const auto node = nodes.find(message.cause.node, during->first.generation, message.cause.rank);
    job.incidents.push_back({message.time, message.cause, message.text, node});
  }
}

void find_gaps(History& job, const Launchers& launchers) {
  const auto missing = [](const GenerationHistory& each) { return each.first.nodes - each.logged_nodes; };
  if (const auto worst = std::ranges::max_element(job.generations, {}, missing);
      worst != job.generations.end() && !is_whole(*worst)) {
    job.gaps.push_back(fmt::format(
        "These logs cover {} of the {} nodes in generation {}. Each node logs only its own workers, so give all the "
        "logs: idistrun --report FILE...",
        worst->logged_nodes, worst->first.nodes, worst->first.generation));
  }
  if (!job.generations.empty() && (job.generations[0].first.generation > 0 || job.count(Next::not_logged) > 0)) {
    const int all = job.generations.back().first.generation + 1;
    job.gaps.push_back(
        fmt::format("These logs have {} of the job's first {} generations. The figures count only those.",
                    job.generations.size(), all));
  }
  for (const LauncherRun* launcher : launchers) {
    if (launcher->attempts.empty()) continue;
    // The least, since a node that was paused may have heard of one generation late.
    Seconds lead = Seconds::max();
    for (const NodeAttempt& attempt : launcher->attempts)
      lead = std::min(lead, attempt.began - job.generation(attempt.generation).began);
    if (lead <= at_one_time) continue;
    job.gaps.push_back(
        fmt::format("The clock of {} seems to be {} ahead of another node's. Times may be off by as much.",
                    launcher->host, duration_text(lead)));
    break;
  }
}

}  // namespace

Seconds History::lost() const {
  Seconds sum{};
  for (const GenerationHistory& each : generations) sum += each.lost;
  return sum;
}

std::size_t History::count(Next next_is) const {
  return std::ranges::count(generations, next_is, &GenerationHistory::next_is);
}

const GenerationHistory& History::generation(int number) const {
  return *std::ranges::lower_bound(generations, number, {},
                                   [](const GenerationHistory& each) { return each.first.generation; });
}

History history_of(const Launchers& launchers) {
  History job{.run_id = launchers[0]->run_id, .began = launchers[0]->began};
  for (const LauncherRun* launcher : launchers) {
    if (job.program.empty()) job.program = launcher->program;
    job.began = std::min(job.began, launcher->began);
    job.ended = std::max(job.ended, launcher->last_event);
  }
  job.generations = gather_generations(launchers);
  job.verdict = verdict_of(launchers, job.generations);
  job.messages = gather_messages(launchers, job.verdict);
  link_generations(job);
  NodeList nodes(job.nodes, launchers);
  find_incidents(job, nodes);
  find_gaps(job, launchers);
  return job;
}

}  // namespace idistrun::report
