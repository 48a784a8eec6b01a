#include "launcher/inspect/local_ranks.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <thread>
#include <utility>

#include "launcher/diagnosis/waits.hpp"

namespace idistrun::inspect {
namespace {

using namespace std::chrono_literals;
using diagnosis::Condition;

constexpr std::size_t probes_per_rank = 8;
constexpr std::size_t askers_limit = 64;
constexpr auto look_interval = 20ms;
constexpr auto usage_window = 300ms;
constexpr auto naming_timeout = 1500ms;

double seconds_since(Probe::Time time) {
  return std::chrono::duration<double>(Probe::Time::clock::now() - time).count();
}

cli::Duration pulse_period(const job::HangSpec& hangs) {
  const auto least = std::min(hangs.warn.value_or(1h), hangs.timeout.value_or(1h));
  return std::clamp<cli::Duration>(least / 20, 100ms, 2s);
}

}  // namespace

LocalRanks::LocalRanks(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
                       const workers::WorkerGroup& workers, std::function<void(double)> waited)
    : spec_(spec),
      journal_(journal),
      workers_(workers),
      waited_(std::move(waited)),
      period_(pulse_period(spec.hangs)),
      pulse_alarm_(executor, [this] { take_pulse(); }),
      look_alarm_(executor, [this] { continue_look(); }) {}

void LocalRanks::begin() {
  ranks_.assign(spec_.workers, {.progressed = Time::clock::now()});
  look_.reset();
  next_look_.reset();
}

void LocalRanks::add_page(pid_t pid, int memory) {
  add(pid, [&](const process::Vitals& vitals) { return make_page_probe(vitals, memory); });
}

void LocalRanks::add_python(pid_t pid, LocalSocket socket) {
  add(pid, [&](const process::Vitals& vitals) {
    return make_python_probe(vitals, std::move(socket),
                             {[this] { wake(); }, std::bind_front(&LocalRanks::warn_cannot_look, this, pid)});
  });
}

void LocalRanks::add(pid_t pid, const std::function<std::shared_ptr<Probe>(const process::Vitals&)>& make) {
  const auto own = process::read_vitals(pid);
  const auto local_rank = workers_.local_rank_of(pid);
  if (!own || !local_rank) return;
  refresh(*local_rank);
  auto& probes = ranks_.at(*local_rank).probes;
  std::erase_if(probes, [pid](const auto& each) { return each->pid() == pid && !each->ends_at_exec(); });
  const auto probe = probes.size() < probes_per_rank ? make(*own) : nullptr;
  if (!probe) return;
  probes.push_back(probe);
  if (probe->has_pulse()) wake();
}

void LocalRanks::warn_cannot_look(pid_t pid, std::string_view error) {
  if (std::exchange(has_warned_, true)) return;
  journal_.warn(
      fmt::format("cannot see what the Python worker with pid {} waits for, so its hangs will go unreported; "
                  "its PyTorch may be newer than this idistrun\n    {}",
                  pid, error));
}

void LocalRanks::wake() {
  if (!next_pulse_) pulse_alarm_.set(next_pulse_ = Time::clock::now() + period_);
}

bool LocalRanks::is_blocked_on_output(int local_rank) const {
  const auto& started = workers_.started();
  return local_rank < std::ssize(started) && (started[local_rank].out->is_full() || started[local_rank].err->is_full());
}

void LocalRanks::refresh(int local_rank) {
  Rank& rank = ranks_.at(local_rank);
  if (is_blocked_on_output(local_rank)) rank.blocked_on_output = Time::clock::now();
  std::erase_if(rank.probes, [&](const std::shared_ptr<Probe>& probe) {
    rank.progressed = std::max(rank.progressed, probe->progressed());
    const auto vitals = probe->vitals();
    if (vitals && vitals->is_stopped()) probe->restart_wait();
    return !vitals;
  });
}

void LocalRanks::take_pulse() {
  if (!next_pulse_) return;
  // If we were frozen, as by a scheduler that suspends the job, then so were the ranks.
  const bool has_slept = Time::clock::now() > *std::exchange(next_pulse_, std::nullopt) + period_ + 1s;
  double longest = 0;
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    refresh(local_rank);
    for (const auto& probe : ranks_[local_rank].probes) {
      if (!probe->has_pulse()) continue;
      wake();
      if (has_slept) probe->restart_wait();
      // A brief answer would replace the detailed one that a look has yet to read.
      if (!look_) probe->pulse();
      if (const auto since = probe->waiting_since()) longest = std::max(longest, seconds_since(*since));
    }
  }
  waited_(longest);
}

void LocalRanks::look(const membership::SurveyScope& scope, std::function<void(States)> done) {
  if (!next_look_) next_look_.emplace();
  if (next_look_->askers.size() == askers_limit) return;
  next_look_->askers.push_back(std::move(done));
  membership::SurveyScope& merged = next_look_->scope;
  merged.usage |= scope.usage;
  merged.all_stacks |= scope.all_stacks;
  merged.stacks.insert(scope.stacks.begin(), scope.stacks.end());
  if (!look_) start_look();
}

void LocalRanks::start_look() {
  look_ = std::exchange(next_look_, std::nullopt);
  look_->began = Time::clock::now();
  if (look_->scope.usage) look_->usage = measure_usage();
  look_alarm_.set(look_->began + (look_->scope.usage ? usage_window : 0ms));
}

void LocalRanks::ask_probes() {
  const membership::SurveyScope& scope = look_->scope;
  const std::vector<Usage> earlier = std::exchange(look_->usage, measure_usage());
  look_->cpu_percents.emplace(ranks_.size());
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    if (scope.usage) {
      const double spent = look_->usage[local_rank].cpu_seconds - earlier[local_rank].cpu_seconds;
      (*look_->cpu_percents)[local_rank] = std::max(0.0, 100 * spent / seconds_since(look_->began));
    }
    refresh(local_rank);
    const bool for_stack = scope.all_stacks || scope.stacks.contains(workers_.assignment().first_rank + local_rank);
    for (const auto& probe : ranks_[local_rank].probes) probe->ask(for_stack);
  }
}

void LocalRanks::continue_look() {
  if (!look_) return;
  look_alarm_.set(Time::clock::now() + look_interval);
  if (!look_->cpu_percents) ask_probes();
  if (!look_->states) {
    bool is_ready = true;
    for (const Rank& rank : ranks_) {
      for (const auto& probe : rank.probes) is_ready &= probe->is_ready();
    }
    if (!is_ready) return;
    read_answers();
  }
  if (Time::clock::now() < give_up_names_at_) {
    if (names_.wait_for(0s) != std::future_status::ready) return;
    give_up_names_at_ = {};
    for (auto& [local_rank, stack] : names_.get()) (*look_->states)[local_rank].said.stack = std::move(stack);
  }
  const Look ended = std::move(*look_);
  look_.reset();
  if (next_look_) start_look();
  for (const auto& asker : ended.askers) asker(*ended.states);
}

void LocalRanks::read_answers() {
  std::vector<NativeStack> native;
  States& states = look_->states.emplace();
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    std::vector<std::uint64_t> addresses;
    diagnosis::RankState& state = states.emplace_back(state_of(local_rank, look_->usage[local_rank], addresses));
    if (!addresses.empty()) native.push_back({local_rank, state.pid, std::move(addresses)});
    state.cpu_percent = (*look_->cpu_percents)[local_rank];
    if (look_->scope.usage) continue;
    for (diagnosis::GroupProgress& group : state.said.groups) group.arrivals.clear();
  }
  give_up_names_at_ = {};
  // One thread at most can be stuck on a file server.
  if (native.empty() || (names_.valid() && names_.wait_for(0s) != std::future_status::ready)) return;
  std::packaged_task<NamedStacks()> task([native = std::move(native)] { return name_stacks(native); });
  names_ = task.get_future();
  try {
    std::thread(std::move(task)).detach();
    give_up_names_at_ = Time::clock::now() + naming_timeout;
  } catch (const std::system_error&) {
    names_ = {};
  }
}

std::vector<LocalRanks::Usage> LocalRanks::measure_usage() const {
  std::vector<Usage> usage(ranks_.size());
  std::map<pid_t, std::size_t> owners;
  const auto& started = workers_.started();
  for (std::size_t local_rank = 0; local_rank < started.size(); ++local_rank)
    owners[started[local_rank].pid] = local_rank;
  // Parents come before their children.
  for (const process::Vitals& each : process::descendants()) {
    const auto owner = owners.find(owners.contains(each.session) ? each.session : each.parent);
    if (owner == owners.end() || each.state == 'Z') continue;
    Usage& sum = usage.at(owners[each.pid] = owner->second);
    sum.cpu_seconds += each.cpu_seconds;
    sum.memory_bytes += each.resident_bytes;
    sum.has_stopped_process |= each.is_stopped();
  }
  return usage;
}

diagnosis::RankState LocalRanks::state_of(int local_rank, const Usage& usage, std::vector<std::uint64_t>& addresses) {
  refresh(local_rank);
  const Rank& rank = ranks_[local_rank];
  diagnosis::RankState state{.rank = workers_.assignment().first_rank + local_rank,
                             .node = workers_.assignment().node_rank,
                             .host = spec_.hostname,
                             .condition = Condition::exited,
                             .idle = seconds_since(rank.progressed),
                             .unblocked = seconds_since(rank.blocked_on_output),
                             .memory_bytes = usage.memory_bytes};
  if (local_rank < std::ssize(workers_.started())) state.pid = workers_.started()[local_rank].pid;
  if (!workers_.is_alive(state.pid)) return state;

  // Of a worker's processes, the rank is the one that has come furthest, and else the first.
  int furthest = -1;
  Time heard;
  for (const auto& probe : rank.probes) {
    Probe::Answer answer = probe->answer();
    const int stage = answer.said.joined || answer.said.wait ? 2 : probe->has_pulse() ? 1 : 0;
    if (stage <= furthest) continue;
    furthest = stage;
    heard = probe->heard();
    state.pid = probe->pid();
    state.inspected = true;
    state.answered = answer.is_current;
    state.has_current_stack = answer.has_current_stack;
    state.said = std::move(answer.said);
    state.waited = probe->waiting_since() ? seconds_since(*probe->waiting_since()) : 0;
    addresses = std::move(answer.addresses);
  }
  const process::Vitals vitals = process::read_vitals(state.pid).value_or(process::Vitals());
  if (vitals.is_stopped() || (!state.inspected && usage.has_stopped_process)) {
    state.condition = Condition::stopped;
  } else if (is_blocked_on_output(local_rank) && !diagnosis::is_waiting(state) && vitals.state != 'R') {
    state.condition = Condition::blocked_on_output;
  } else {
    state.condition = vitals.state == 'D' ? Condition::in_kernel : Condition::running;
    // It was waiting when last heard, and may just be slow to say so again.
    if (!state.answered && state.waited > 0) state.idle = std::min(state.idle, seconds_since(heard));
  }
  return state;
}

}  // namespace idistrun::inspect
