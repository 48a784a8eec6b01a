#include "launcher/remote/fleet.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <ranges>
#include <set>
#include <utility>

#include "launcher/plan/plan.hpp"

namespace idistrun::remote {
namespace {

using namespace std::chrono_literals;

// Few enough for a jump host, whose sshd starts to drop callers at ten that have not logged in yet.
constexpr int logins_at_once = 10;
// How long hosts that suffice wait for slower logins, which would otherwise cost a regrouping.
constexpr auto straggler_wait = 3s;
// A node that says it has joined is counted on only when its coordinator has surely done so.
constexpr auto settling_time = 1s;
// Successors come from the oldest nodes.
constexpr std::size_t contacts_given = 5;

}  // namespace

Fleet::Fleet(const job::RemoteSpec& spec, Time now)
    : spec_(spec), bounds_(spec.first.rendezvous), began_(now), next_reminder_(now + 3s), listed_(spec.nodes) {}

void Fleet::ready(int process, const control::RemoteFacts& facts) {
  if (!launchers_.contains(process)) return;
  launchers_.at(process).stage = Stage::ready;
  launchers_.at(process).facts = facts;
}

void Fleet::hear(int process, const control::NodeReport& report, Time now) {
  if (!launchers_.contains(process)) return;
  Launcher& launcher = launchers_.at(process);
  using Kind = control::NodeReport::Kind;
  if (report.kind == Kind::started) launcher.has_run = has_started_ = true;
  if (report.kind == Kind::left || report.kind == Kind::gave_up) launcher.complaint = report.text;
  if (report.kind == Kind::coordinates) coordinator_ = process;
  if (report.kind == Kind::verdict) close();
  if (report.kind == Kind::joined) {
    launcher.stage = Stage::joined;
    launcher.since = now;
    launcher.workers = std::clamp(report.code, 1, config::workers_per_node_limit);
  }
}

void Fleet::ended(int process, int code, std::string_view errors, Time now) {
  const Launcher launcher = std::move(launchers_.extract(process).mapped());
  const config::Host& host = launcher.node.host;
  const bool had_request = launcher.stage >= Stage::requested;
  if (!bounds_.is_elastic) {
    close();
    if (!had_request && !launcher.is_leaving)
      actions_.emplace_back(Fail{control::explain_ssh(spec_, host, code, errors)});
    return;
  }
  // The last node's words are the remote launcher's verdict.
  if (is_closed_ || is_exhausted()) return;
  if (!launcher.is_leaving) {
    std::string reason = had_request ? launcher.complaint : control::explain_ssh(spec_, host, code, errors);
    if (reason.empty()) reason = fmt::format("the connection to {} ended with code {}", host.name, code);
    penalize(launcher, reason, now);
  }
  if (listener_ != process || has_started_) return;
  // The others wait for a listener that is gone. They are called again, and one of them takes its place.
  listener_.reset();
  coordinator_.reset();
  sufficed_.reset();
  for (const auto& [other, each] : launchers_) {
    if (each.stage >= Stage::requested) drop(other);
  }
}

void Fleet::penalize(const Launcher& launcher, const std::string& reason, Time now) {
  Penalty& penalty = penalties_[launcher.node.host.name];
  if (launcher.stage == Stage::joined && now - launcher.since > spec_.most_cooldown) penalty.failures = 0;
  const auto wait = std::min(spec_.most_cooldown, spec_.least_cooldown * (1 << std::min(penalty.failures++, 20)));
  penalty.until = now + wait;
  actions_.emplace_back(Warn{fmt::format("{}\n    {} is not called again for {} s", reason, launcher.node.host.name,
                                         std::chrono::ceil<std::chrono::seconds>(wait).count())});
}

void Fleet::drop(int process) {
  if (!std::exchange(launchers_.at(process).is_leaving, true)) actions_.emplace_back(Drop{process});
}

void Fleet::drop_idle() {
  for (const auto& [process, launcher] : launchers_) {
    if (!launcher.has_run) drop(process);
  }
}

int Fleet::count(Stage stage) const {
  return static_cast<int>(std::ranges::count_if(launchers_, [&](const auto& each) { return each.second.is(stage); }));
}

bool Fleet::is_exhausted() const {
  if (is_closed_) return launchers_.empty();
  const auto has_joined = [](const auto& each) { return each.second.stage == Stage::joined; };
  return has_started_ && bounds_.is_elastic && std::ranges::none_of(launchers_, has_joined);
}

// As the coordinator counts: by age, and whole nodes only. A node that has no request yet may be cut to fit.
bool Fleet::suffices(const std::vector<const Launcher*>& launchers, int least_workers) const {
  int nodes = 0, room = bounds_.max_workers.value_or(INT_MAX), workers = 0;
  for (const Launcher* each : launchers) {
    const int offered = each->workers > 0 ? each->workers : config::workers_per_node_limit;
    const int taken = each->stage < Stage::requested ? std::min(offered, room) : offered;
    if (nodes == bounds_.max_nodes || taken == 0 || taken > room) continue;
    ++nodes;
    workers += taken;
    if (each->workers > 0) room -= taken;
  }
  return nodes >= bounds_.min_nodes && workers >= least_workers;
}

std::vector<Fleet::Action> Fleet::advance(Time now) {
  if (!is_closed_ && bounds_.is_elastic) {
    drop_overdue(now);
    release_unlisted(now);
  }
  if (!is_closed_) {
    const bool has_called_all = call_hosts(now);
    if (!listener_) choose_listener(has_called_all, now);
    for (const auto& [process, launcher] : launchers_) {
      if (listener_ && launcher.is(Stage::ready) && !is_exhausted()) send_request(process, now);
    }
  }
  for (const auto& [process, launcher] : launchers_) {
    if (is_closed_ && listener_ && launcher.stage < Stage::requested) drop(process);
  }
  if (!listener_ && (!is_closed_ || (!bounds_.is_elastic && is_logging_in()))) wait_for_hosts(now);
  return std::exchange(actions_, {});
}

void Fleet::drop_overdue(Time now) {
  for (const auto& [process, launcher] : launchers_) {
    const bool is_due = launcher.stage == Stage::logging_in || launcher.stage == Stage::requested;
    if (!is_due || launcher.is_leaving || now < launcher.since + spec_.login_timeout) continue;
    penalize(launcher,
             fmt::format("{} did not {} in time; --start-timeout gives it longer", launcher.node.host.name,
                         launcher.stage == Stage::requested ? "reach the other nodes" : "answer ssh"),
             now);
    drop(process);
  }
}

// TERM would end a job that cannot spare the node.
void Fleet::release_unlisted(Time now) {
  std::map<std::string, const config::Host*> listed;
  for (const Node& node : listed_) listed[node.host.name] = &node.host;
  std::erase_if(penalties_, [&](const auto& each) { return !listed.contains(each.first) && each.second.until < now; });
  // The youngest go first.
  for (auto& [process, launcher] : std::views::reverse(launchers_)) {
    const config::Host& host = launcher.node.host;
    const bool is_listed = listed.contains(host.name) && *listed[host.name] == host;
    if (is_listed) launcher.is_kept = false;
    if (is_listed || launcher.is_leaving || launcher.stage == Stage::requested) continue;
    if (launcher.stage != Stage::joined) {
      drop(process);
      continue;
    }
    std::vector<const Launcher*> others;
    for (const auto& [other, each] : launchers_) {
      if (other != process && each.is(Stage::joined) && now >= each.since + settling_time) others.push_back(&each);
    }
    const char* change = listed.contains(host.name) ? "is listed with other slots" : "is no longer listed";
    if (has_started_ && suffices(others, bounds_.min_workers)) {
      launcher.is_leaving = true;
      actions_.emplace_back(Warn{fmt::format("{} {}, and leaves the job", host.name, change)});
      actions_.emplace_back(Dismiss{process});
    } else if (has_started_ && !std::exchange(launcher.is_kept, true)) {
      actions_.emplace_back(Warn{fmt::format("{} {}, but stays until the job can do without it", host.name, change)});
    }
  }
}

bool Fleet::call_hosts(Time now) {
  if (!bounds_.is_elastic && listener_) return true;
  std::set<std::string_view> taken;
  for (const auto& [_, launcher] : launchers_) taken.insert(launcher.node.host.name);
  int logins = count(Stage::logging_in);
  for (const Node& node : listed_) {
    const auto penalty = penalties_.find(node.host.name);
    if (taken.contains(node.host.name) || (penalty != penalties_.end() && now < penalty->second.until)) continue;
    ++logins;
    if (logins > logins_at_once || requests_ + logins > config::node_limit) return false;
    launchers_[processes_] = {.node = node, .since = now, .workers = node.host.slots.value_or(0)};
    actions_.emplace_back(Connect{processes_++, node});
  }
  return true;
}

void Fleet::choose_listener(bool has_called_all, Time now) {
  std::vector<const Launcher*> ready;
  std::optional<int> first;
  bool is_settled = has_called_all;
  for (const auto& [process, launcher] : launchers_) {
    is_settled = is_settled && launcher.is(Stage::ready);
    if (!launcher.is(Stage::ready)) continue;
    ready.push_back(&launcher);
    if (!first) first = process;
  }
  if (!bounds_.is_elastic) {
    if (is_settled) listener_ = first;
  } else if (suffices(ready, bounds_.first_workers)) {
    if (!sufficed_) sufficed_ = now;
    if (is_settled || now >= *sufficed_ + straggler_wait) listener_ = first;
  } else if (is_settled && !spec_.discovery) {
    close();
    actions_.emplace_back(Fail{fmt::format(
        "only {} of the {} hosts can take part, which is too few for the job to start", ready.size(), listed_.size())});
  }
}

std::string Fleet::who_is_logging_in() const {
  const auto first =
      std::ranges::find_if(launchers_, [](const auto& each) { return each.second.is(Stage::logging_in); });
  const int more = count(Stage::logging_in) - 1;
  return first->second.node.host.name + (more > 0 ? fmt::format(" and {} more", more) : "");
}

void Fleet::wait_for_hosts(Time now) {
  const bool is_late = now >= began_ + bounds_.join_timeout;
  if (!is_late && now < next_reminder_) return;
  next_reminder_ = now + std::min<Time::duration>(2 * (now - began_), 5min);
  int workers = 0;
  for (const auto& [_, each] : launchers_) workers += each.stage == Stage::ready ? std::max(each.workers, 1) : 0;
  const std::string state = fmt::format("{} of {} listed hosts are ready, with {} of the {} workers needed",
                                        count(Stage::ready), listed_.size(), workers, bounds_.first_workers);
  if (!is_late) {
    actions_.emplace_back(
        Warn{is_logging_in() ? "waiting for ssh to " + who_is_logging_in() : "waiting for hosts: " + state});
    return;
  }
  actions_.emplace_back(Fail{is_logging_in()
                                 ? fmt::format("ssh to {} did not start idistrun in time; see that it logs in without "
                                               "a question, or raise --start-timeout",
                                               who_is_logging_in())
                                 : "too few hosts came: " + state + "; --elastic-timeout waits longer"});
  close();
  drop_idle();
}

void Fleet::send_request(int process, Time now) {
  Launcher& launcher = launchers_.at(process);
  config::Host host = launcher.node.host;
  std::vector<const Launcher*> contacts;
  int room = bounds_.max_workers.value_or(INT_MAX);
  if (bounds_.is_elastic) {
    for (const auto& [_, each] : launchers_) {
      if (each.stage >= Stage::requested && !each.is_leaving) room = std::max(0, room - each.workers);
      if (has_started_ && each.stage == Stage::joined && contacts.size() < contacts_given) contacts.push_back(&each);
    }
  }
  // A spare keeps its slots, since it may have to stand in for a whole node.
  if (host.slots && bounds_.max_workers) host.slots = std::min(*host.slots, room > 0 ? room : *bounds_.max_workers);
  launcher.workers = host.slots.value_or(0);
  launcher.stage = Stage::requested;
  launcher.since = now;

  const auto addresses_of = [&](const Launcher& other) {
    return control::addresses_of(other.node, other.facts, launcher.facts);
  };
  const int known = coordinator_.value_or(*listener_);
  const Launcher& first = !has_started_                ? launchers_.at(*listener_)
                          : launchers_.contains(known) ? launchers_.at(known)
                                                       : *contacts.front();
  job::PresetRank preset{spec_.id, requests_++, addresses_of(first), process == listener_};
  for (const Launcher* each : contacts) preset.contacts.push_back(addresses_of(*each).front());
  actions_.emplace_back(SendRequest{process, plan::request_for(spec_, host, std::move(preset))});
}

}  // namespace idistrun::remote
