#include "launcher/report/event_log.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "launcher/report/wording.hpp"

namespace idistrun::report {
namespace {

constexpr std::size_t line_limit = std::size_t{4} << 20;
constexpr std::uint64_t total_limit = std::uint64_t{4} << 30;
constexpr std::size_t live_launcher_limit = 4096;
constexpr std::size_t progress_kept = 12;
constexpr double latest_time = 1e11;

[[noreturn]] void reject_foreign(const std::string& name) {
  throw cli::UsageError(name +
                        " is not an event log; give the file that --events wrote: JSON Lines in UTF-8, not compressed");
}

template <typename Test>
LauncherRun* newest_that(const std::vector<LauncherRun*>& live, Test test) {
  const auto found = std::find_if(live.rbegin(), live.rend(), [&](const LauncherRun* each) { return test(*each); });
  return found == live.rend() ? nullptr : *found;
}

bool is_idle(const LauncherRun& launcher) { return launcher.attempts.empty() || launcher.attempts.back().running <= 0; }

}  // namespace

void EventLog::begin_file(std::string name) { file_ = {.name = std::move(name)}; }

void EventLog::add(std::string_view bytes) {
  file_.bytes += bytes.size();
  bytes_ += bytes.size();
  if (bytes_ > total_limit) {
    throw cli::UsageError(file_.name + " takes the logs past 4 GiB; give fewer, or pick one job's lines with grep");
  }
  while (!bytes.empty()) {
    const std::size_t end = bytes.find('\n');
    file_.line += bytes.substr(0, std::min(end, line_limit - file_.line.size()));
    if (end == std::string_view::npos) break;
    if (!take_line() && file_.damaged++ == 0) file_.first_damaged = file_.lines;
    bytes.remove_prefix(end + 1);
  }
  if (file_.bytes > 2 * line_limit && file_.events + file_.newer == 0) reject_foreign(file_.name);
}

void EventLog::end_file() {
  const bool is_cut = file_.line.starts_with('{');
  const bool ends_well = take_line();
  if (!ends_well && !is_cut && file_.damaged++ == 0) file_.first_damaged = file_.lines;
  if (file_.events == 0 && file_.newer > 0) {
    throw cli::UsageError(
        fmt::format("{} has events of format version {}, and this idistrun reads version {}; use the one "
                    "that wrote it",
                    file_.name, file_.newest_version, events::log_version));
  }
  if (file_.events == 0 && file_.damaged > 0) reject_foreign(file_.name);

  const auto note = [this](const std::string& text) { omissions_.push_back(file_.name + text); };
  if (file_.events == 0) return note(" has no events");
  if (!ends_well && is_cut) note(" ends in the middle of a line, which is left out");
  if (file_.damaged > 0) {
    note(fmt::format(": left out {} that could not be read, from line {}", counted(file_.damaged, "line"),
                     file_.first_damaged));
  }
  if (file_.newer > 0) {
    note(fmt::format(": left out {} of format version {}, which a newer idistrun can show",
                     counted(file_.newer, "event"), file_.newest_version));
  }
  if (file_.orphans > 0) {
    note(fmt::format(": left out {} of workers whose generation's start is missing", counted(file_.orphans, "event")));
  }
  if (file_.unknown > 0) {
    note(fmt::format(": left out {} of a kind that this idistrun does not know", counted(file_.unknown, "event")));
  }
}

const std::deque<LauncherRun>& EventLog::launchers() const {
  if (!launchers_.empty()) return launchers_;
  throw cli::UsageError((omissions_.size() == 1 ? omissions_[0] : "these files have no events") +
                        "; a job writes them if it is started with --events FILE");
}

// False if it is damaged.
bool EventLog::take_line() {
  ++file_.lines;
  const std::string line = std::exchange(file_.line, {});
  if (line.find_first_not_of(" \t\r") == std::string::npos || take_text(line)) return true;
  // Files get joined after a cut. A quote within a string is escaped, so no worker's text can pass for an event.
  if (const std::size_t last = line.rfind(R"({"version":)"); last != 0 && last != std::string::npos)
    take_text(std::string_view(line).substr(last));
  return false;
}

bool EventLog::take_text(std::string_view text) {
  events::LogLine line = events::decode_line(text);
  if (line.version == 0 || line.event.empty()) return false;
  if (line.version > events::log_version) {
    ++file_.newer;
    file_.newest_version = std::max(file_.newest_version, line.version);
    return true;
  }
  if (line.time <= 0 || line.time > latest_time) return false;
  ++file_.events;
  if (!line.body) {
    ++file_.unknown;
    return true;
  }
  migration_.apply(line);
  const std::string_view host = keep(line.host), run_id = keep(line.run_id);
  const Origin from{host, run_id, Seconds(line.time), live_[{host, run_id}]};
  std::visit([&](const auto& event) { this->take(from, event); }, *line.body);
  return true;
}

void EventLog::take(const Origin& from, const events::Launched& event) { launch(from).program = keep(event.program); }

void EventLog::take(const Origin& from, const events::NodeJoined& event) {
  author(from).peers.insert(keep(event.node));
}

void EventLog::take(const Origin& from, const events::GenerationStarted& event) {
  const auto could_be = [&](const LauncherRun& each) {
    return each.attempts.empty() || each.attempts.back().generation < event.generation;
  };
  LauncherRun* launcher = newest_that(from.live, [&](const LauncherRun& each) {
    return is_idle(each) && !each.attempts.empty() && each.attempts.back().generation == event.generation - 1 &&
           each.attempts.back().node_rank == event.node_rank;
  });
  if (!launcher) launcher = newest_that(from.live, [&](const auto& each) { return could_be(each) && is_idle(each); });
  if (!launcher) launcher = newest_that(from.live, could_be);
  NodeAttempt attempt{event, keep(event.reason), event.cause};
  attempt.began = attempt.last_start = attempt.last_exit = from.time;
  author(from, launcher ? launcher : &launch(from)).attempts.push_back(std::move(attempt));
}

void EventLog::take(const Origin& from, const events::WorkerStarted& event) {
  NodeAttempt* attempt = attempt_of(from, event.generation, event.rank);
  if (!attempt) return;
  ++attempt->running;
  attempt->last_start = from.time;
}

void EventLog::take(const Origin& from, const events::WorkerExited& event) {
  NodeAttempt* attempt = attempt_of(from, event.generation, event.rank);
  if (!attempt) return;
  // A worker that could not start has an exit and no start.
  attempt->running = std::max<std::int64_t>(attempt->running - 1, 0);
  attempt->last_exit = from.time;
  attempt->cpu_time += Seconds(event.cpu_seconds);
  attempt->peak_memory_bytes = std::max(attempt->peak_memory_bytes, event.peak_memory_bytes);
  if (!attempt->first_failure && (event.code.value_or(0) != 0 || event.signal)) attempt->first_failure = from.time;
}

void EventLog::take(const Origin& from, const events::Progressed& event) {
  NodeAttempt* attempt = attempt_of(from, event.generation, event.rank);
  if (!attempt) return;
  std::vector<Progress>& kept = attempt->progress;
  // The entry that is nearest to its neighbours makes room, so that the rest stay spread over the generation.
  if (kept.size() == (attempt->node_rank == 0 ? progress_kept : 2)) {
    std::size_t least = kept.size() - 1;
    Seconds gap = from.time - kept[least - 1].time;
    for (std::size_t at = 1; at + 1 < kept.size(); ++at) {
      if (kept[at + 1].time - kept[at - 1].time >= gap) continue;
      least = at;
      gap = kept[at + 1].time - kept[at - 1].time;
    }
    kept.erase(kept.begin() + static_cast<std::ptrdiff_t>(least));
  }
  kept.push_back({event, from.time});
}

void EventLog::take(const Origin& from, const events::SignalReceived& event) {
  author(from).remarks.push_back({from.time, keep("received " + event.signal)});
}

void EventLog::take(const Origin& from, const events::Warned& event) {
  LauncherRun& launcher = author(from);
  if (!event.announces_generation) launcher.remarks.push_back({from.time, keep(event.text), event.cause});
}

void EventLog::take(const Origin& from, const events::Finished& event) {
  LauncherRun& launcher = author(from, newest_that(from.live, is_idle));
  launcher.verdict = {{from.time, keep(event.text), event.cause}, event.code, event.left_job};
  std::erase(from.live, &launcher);
}

void EventLog::take(const Origin& from, const events::OutputLost& event) {
  constexpr std::size_t most_searched = 4096;
  for (LauncherRun& launcher : launchers_ | std::views::reverse | std::views::take(most_searched)) {
    if (launcher.host != from.host || launcher.run_id != from.run_id) continue;
    if (!launcher.verdict || launcher.verdict->code != 0) continue;
    launcher.verdict = {{launcher.verdict->time, keep(event.text)}, event.code};
    return;
  }
}

NodeAttempt* EventLog::attempt_of(const Origin& from, int generation, int rank) {
  LauncherRun* launcher = newest_that(from.live, [&](const LauncherRun& each) {
    return !each.attempts.empty() && each.attempts.back().generation == generation &&
           each.attempts.back().has_rank(rank);
  });
  if (!launcher) ++file_.orphans;
  return launcher ? &author(from, launcher).attempts.back() : nullptr;
}

// Credits the event to `likeliest`, or else to the newest launcher.
LauncherRun& EventLog::author(const Origin& from, LauncherRun* likeliest) {
  LauncherRun& launcher = likeliest ? *likeliest : from.live.empty() ? launch(from) : *from.live.back();
  launcher.last_event = std::max(launcher.last_event, from.time);
  return launcher;
}

LauncherRun& EventLog::launch(const Origin& from) {
  if (from.live.size() == live_launcher_limit) from.live.erase(from.live.begin());
  launchers_.push_back({.host = from.host, .run_id = from.run_id, .began = from.time, .last_event = from.time});
  return *from.live.emplace_back(&launchers_.back());
}

std::string_view EventLog::keep(std::string_view text) {
  const auto found = texts_.find(text);
  return found != texts_.end() ? *found : *texts_.emplace(text).first;
}

}  // namespace idistrun::report
