#include "launcher/report/event_log.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>
#include <utility>

#include "launcher/report/wording.hpp"

namespace idistrun::report {
namespace {

constexpr std::size_t line_limit = std::size_t{4} << 20;
constexpr std::uint64_t total_limit = std::uint64_t{4} << 30;
constexpr std::size_t live_launcher_limit = 4096;
constexpr double latest_time = 1e11;

[[noreturn]] void reject_foreign(const std::string& name) {
  throw BadLog(name + " is not an event log; give the file that --events wrote: JSON Lines in UTF-8, not compressed");
}

template <typename Test>
Launcher* newest_that(const std::vector<Launcher*>& live, Test test) {
  const auto found = std::find_if(live.rbegin(), live.rend(), [&](const Launcher* each) { return test(*each); });
  return found == live.rend() ? nullptr : *found;
}

bool is_idle(const Launcher& launcher) { return launcher.attempts.empty() || launcher.attempts.back().running <= 0; }

// The warning that comes with each later generation. Logs from before `reason` have only that.
std::optional<std::string_view> reason_in(std::string_view warning) {
  const std::size_t colon = warning.find(": ");
  const std::string_view lead = warning.substr(0, colon);
  const bool matches = (lead.starts_with("restart ") && lead.find(" of ") != std::string_view::npos) ||
                       (lead.starts_with("generation ") && lead.find(" regroups ") != std::string_view::npos);
  if (!matches || colon == std::string_view::npos) return std::nullopt;
  return warning.substr(colon + 2);
}

}  // namespace

// A field that is missing, or of another type, reads as empty or as 0.
struct EventLog::Event {
  nlohmann::json fields;

  std::string_view text(const char* name) const {
    const auto found = fields.find(name);
    return found != fields.end() && found->is_string() ? found->get_ref<const std::string&>() : std::string_view();
  }
  double number(const char* name) const {
    const auto found = fields.find(name);
    return found != fields.end() && found->is_number() ? std::clamp(found->get<double>(), 0.0, 1e15) : 0;
  }
  int count(const char* name) const { return static_cast<int>(std::min(number(name), 1e9)); }
  std::string_view kind() const { return text("event"); }
  Seconds time() const { return Seconds(number("time")); }
};

void EventLog::begin_file(std::string name) { file_ = {.name = std::move(name)}; }

void EventLog::add(std::string_view bytes) {
  file_.bytes += bytes.size();
  bytes_ += bytes.size();
  if (bytes_ > total_limit) {
    throw BadLog(file_.name + " takes the logs past 4 GiB; give fewer, or pick one job's lines with grep");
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
    throw BadLog(
        fmt::format("{} has events of format version {}, and this idistrun reads version {}; use the one "
                    "that wrote it",
                    file_.name, file_.newest_version, readable_version));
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

const std::deque<Launcher>& EventLog::launchers() const {
  if (!launchers_.empty()) return launchers_;
  throw BadLog((omissions_.size() == 1 ? omissions_[0] : "these files have no events") +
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
  const Event event{nlohmann::json::parse(text, nullptr, false)};
  const int version = event.count("version");
  if (version == 0 || event.kind().empty()) return false;
  if (version > readable_version) {
    ++file_.newer;
    file_.newest_version = std::max(file_.newest_version, version);
    return true;
  }
  if (event.time().count() <= 0 || event.time().count() > latest_time) return false;
  ++file_.events;
  take(event);
  return true;
}

void EventLog::take(const Event& event) {
  const std::string_view kind = event.kind();
  Candidates& live = live_[{keep(event.text("host")), keep(event.text("run_id"))}];
  if (kind == "generation") return take_generation(event, live);
  if (kind == "start" || kind == "exit") return take_worker(event, live);
  if (kind == "launch") {
    launch(event, live).program = keep(event.text("program"));
    return;
  }
  if (kind == "lost_output") return take_loss(event);
  if (kind != "join" && kind != "signal" && kind != "warning" && kind != "verdict") {
    ++file_.unknown;
    return;
  }

  Launcher* idle = kind == "verdict" ? newest_that(live, is_idle) : nullptr;
  Launcher& launcher = idle ? *idle : live.empty() ? launch(event, live) : *live.back();
  launcher.last_event = std::max(launcher.last_event, event.time());
  if (kind == "join") {
    launcher.peers.insert(keep(event.text("node")));
  } else if (kind == "signal") {
    launcher.remarks.push_back({event.time(), keep(fmt::format("received {}", event.text("signal")))});
  } else if (kind == "verdict") {
    launcher.verdict = {{event.time(), keep(event.text("text"))}, event.count("code")};
    std::erase(live, &launcher);
  } else if (const auto reason = reason_in(event.text("text"))) {
    launcher.next_reason = keep(*reason);
  } else {
    launcher.remarks.push_back({event.time(), keep(event.text("text"))});
  }
}

// It follows the verdict of a success, and takes its place.
void EventLog::take_loss(const Event& event) {
  constexpr std::size_t most_searched = 4096;
  for (Launcher& launcher : launchers_ | std::views::reverse | std::views::take(most_searched)) {
    if (launcher.host != event.text("host") || launcher.run_id != event.text("run_id")) continue;
    if (!launcher.verdict || launcher.verdict->code != 0) continue;
    launcher.verdict = {{launcher.verdict->time, keep(event.text("text"))}, event.count("code")};
    return;
  }
}

void EventLog::take_generation(const Event& event, Candidates& live) {
  const Seconds now = event.time();
  NodeAttempt attempt{.generation = event.count("generation"),
                      .restarts = event.count("restarts"),
                      .nodes = event.count("nodes"),
                      .world_size = event.count("world_size"),
                      .node_rank = event.count("node_rank"),
                      .first_rank = event.count("first_rank"),
                      .workers = event.count("workers"),
                      .reason = keep(event.text("reason")),
                      .began = now,
                      .last_start = now,
                      .last_exit = now};
  const auto could_be = [&](const Launcher& each) {
    return each.attempts.empty() || each.attempts.back().generation < attempt.generation;
  };
  Launcher* launcher = newest_that(live, [&](const Launcher& each) {
    return is_idle(each) && !each.attempts.empty() && each.attempts.back().generation == attempt.generation - 1 &&
           each.attempts.back().node_rank == attempt.node_rank;
  });
  if (!launcher) launcher = newest_that(live, [&](const Launcher& each) { return could_be(each) && is_idle(each); });
  if (!launcher) launcher = newest_that(live, could_be);
  if (!launcher) launcher = &launch(event, live);
  if (attempt.reason.empty() && attempt.generation > 0) attempt.reason = launcher->next_reason;
  launcher->attempts.push_back(attempt);
  launcher->last_event = std::max(launcher->last_event, now);
}

void EventLog::take_worker(const Event& event, const Candidates& live) {
  const int generation = event.count("generation"), rank = event.count("rank");
  Launcher* launcher = newest_that(live, [&](const Launcher& each) {
    return !each.attempts.empty() && each.attempts.back().generation == generation &&
           each.attempts.back().has_rank(rank);
  });
  if (!launcher) {
    ++file_.orphans;
    return;
  }
  const Seconds now = event.time();
  NodeAttempt& attempt = launcher->attempts.back();
  launcher->last_event = std::max(launcher->last_event, now);
  if (event.kind() == "start") {
    ++attempt.running;
    attempt.last_start = now;
    return;
  }
  // A worker that could not start has an exit and no start.
  attempt.running = std::max<std::int64_t>(attempt.running - 1, 0);
  attempt.last_exit = now;
  attempt.cpu_time += Seconds(event.number("cpu_seconds"));
  attempt.peak_memory_bytes = std::max(attempt.peak_memory_bytes, event.number("peak_memory_bytes"));
  if (!attempt.first_failure && (event.count("code") != 0 || !event.text("signal").empty()))
    attempt.first_failure = now;
}

Launcher& EventLog::launch(const Event& event, Candidates& live) {
  if (live.size() == live_launcher_limit) live.erase(live.begin());
  launchers_.push_back({.host = keep(event.text("host")),
                        .run_id = keep(event.text("run_id")),
                        .began = event.time(),
                        .last_event = event.time()});
  return *live.emplace_back(&launchers_.back());
}

std::string_view EventLog::keep(std::string_view text) {
  const auto found = texts_.find(text);
  return found != texts_.end() ? *found : *texts_.emplace(text).first;
}

}  // namespace idistrun::report
