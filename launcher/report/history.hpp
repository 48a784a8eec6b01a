// What happened to one job, put together from the launchers whose logs are at hand. It points into their EventLog.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "launcher/report/event_log.hpp"

namespace idistrun::report {

// Not empty, and in the order in which they first got workers.
using Launchers = std::vector<const LauncherRun*>;

struct GenerationHistory {
  enum class Next { none, restart, regrouping, not_logged };

  NodeAttempt first;  // for what all of its nodes share
  int logged_nodes = 0;
  Seconds began{};
  Seconds ready{};    // its last worker had started
  Seconds stopped{};  // its work stopped: a worker failed, a hang or a silence began, or else the last worker exited
  Seconds ended{};    // the next one began, or the job ended
  bool is_running = false;
  Next next_is = Next::none;
  std::string_view reason;  // why it ended
  LoggedCause cause;
  Seconds lost{};  // from `stopped` until the next one was ready
};

// One launcher after another on a host. A host that is only named in others' logs has none.
struct NodeHistory {
  std::string host;
  int twin = 1;  // counts launchers that ran on the host side by side
  Launchers launchers;
  int faults = 0;
};

// The same words from several nodes at one time count once.
struct MergedRemark : Remark {
  std::vector<std::string_view> hosts;
  std::optional<int> code;  // of a launcher that ended otherwise than the job
};

// A generation's end, or a hang report.
struct Incident {
  Seconds time{};
  LoggedCause cause;
  std::string_view text;
  std::optional<std::size_t> node;  // in History::nodes
  std::optional<int> generation;    // that it ended
};

struct History {
  std::string_view program;
  std::string_view run_id;
  Seconds began{};
  Seconds ended{};
  std::optional<LoggedVerdict> verdict;
  std::vector<GenerationHistory> generations;
  std::vector<NodeHistory> nodes;
  std::vector<MergedRemark> messages;
  std::vector<Incident> incidents;
  std::vector<std::string> gaps;  // what the logs cannot tell

  Seconds lost() const;
  std::size_t count(GenerationHistory::Next next_is) const;
  const GenerationHistory& generation(int number) const;
};

// Oldest first. A launcher whose log was given twice counts once.
std::vector<Launchers> sort_into_jobs(const std::deque<LauncherRun>& launchers);

History history_of(const Launchers& launchers);

}  // namespace idistrun::report
