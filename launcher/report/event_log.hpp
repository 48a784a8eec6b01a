// Reads event logs piece by piece, and keeps only what each launcher did in each generation, so that a
// log may be far larger than memory. Lines that cannot be used are counted, and never stop the reading.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/cli/settings.hpp"
#include "launcher/events/log_line.hpp"

namespace idistrun::report {

using events::LoggedCause;

// Points in time count from the epoch, by the clock of the node that logged them.
using Seconds = std::chrono::duration<double>;

struct Progress : events::Progressed {
  Seconds time{};
};

// One node's part in one generation.
struct NodeAttempt : events::GenerationLayout {
  std::string_view reason;  // why the generation before it ended
  LoggedCause cause;
  Seconds began{};
  Seconds last_start{};
  Seconds last_exit{};
  std::optional<Seconds> first_failure;
  std::int64_t running = 0;  // workers that have a start and no exit
  Seconds cpu_time{};
  std::int64_t peak_memory_bytes = 0;
  std::vector<Progress> progress;  // the first and the last, and of a job's first node some between

  bool has_rank(int rank) const { return rank >= first_rank && rank - first_rank < workers; }
};

struct Remark {
  Seconds time{};
  std::string_view text;
  LoggedCause cause;
};

struct LoggedVerdict : Remark {
  int code = 0;
  bool left_job = false;
};

// One run of idistrun on one node.
struct LauncherRun {
  std::string_view host;
  std::string_view run_id;
  std::string_view program;
  Seconds began{};
  Seconds last_event{};
  std::vector<NodeAttempt> attempts;  // by rising generation
  std::vector<Remark> remarks;
  std::set<std::string_view> peers;  // that joined it
  std::optional<LoggedVerdict> verdict;
};

// Its launchers' texts live as long as it does. Files are read as if they were joined. Any call may throw UsageError.
class EventLog {
 public:
  void begin_file(std::string name);
  void add(std::string_view bytes);
  void end_file();

  // There is at least one.
  const std::deque<LauncherRun>& launchers() const;
  // What was left out of each file.
  const std::vector<std::string>& omissions() const { return omissions_; }

 private:
  using Candidates = std::vector<LauncherRun*>;
  // Who logged an event, and when.
  struct Origin {
    std::string_view host, run_id;
    Seconds time;
    Candidates& live;
  };
  struct File {
    std::string name;
    std::string line;
    std::uint64_t lines = 0, bytes = 0, events = 0, damaged = 0, first_damaged = 0, newer = 0, unknown = 0, orphans = 0;
    int newest_version = 0;
  };

  bool take_line();
  bool take_text(std::string_view text);
  void take(const Origin& from, const events::Launched& event);
  void take(const Origin& from, const events::NodeJoined& event);
  void take(const Origin& from, const events::GenerationStarted& event);
  void take(const Origin& from, const events::WorkerStarted& event);
  void take(const Origin& from, const events::WorkerExited& event);
  void take(const Origin& from, const events::Progressed& event);
  void take(const Origin& from, const events::SignalReceived& event);
  void take(const Origin& from, const events::Warned& event);
  void take(const Origin& from, const events::Finished& event);
  void take(const Origin& from, const events::OutputLost& event);
  NodeAttempt* attempt_of(const Origin& from, int generation, int rank);
  LauncherRun& author(const Origin& from, LauncherRun* likeliest = nullptr);
  LauncherRun& launch(const Origin& from);
  std::string_view keep(std::string_view text);

  File file_;
  events::LogMigration migration_;
  std::uint64_t bytes_ = 0;
  std::set<std::string, std::less<>> texts_;
  std::deque<LauncherRun> launchers_;
  // Those without a verdict, by host and run id, oldest first. An event does not say which of them wrote it.
  std::map<std::pair<std::string_view, std::string_view>, Candidates> live_;
  std::vector<std::string> omissions_;
};

}  // namespace idistrun::report
