#include "launcher/inspect/local_ranks.hpp"

#include <algorithm>
#include <boost/asio/post.hpp>
#include <map>
#include <thread>
#include <utility>

#include "launcher/diagnosis/last_words.hpp"
#include "launcher/diagnosis/stacks.hpp"
#include "launcher/process/tcp_traffic.hpp"

namespace idistrun::inspect {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t askers_limit = 64;
constexpr auto look_interval = 20ms;
constexpr auto usage_window = 300ms;
constexpr auto naming_timeout = 1500ms;

// The share of a core under which a rank rests, and under which a node's ranks do together.
constexpr double resting_share = 0.05, resting_node_share = 0.5;
// So 256 KiB or 100 wakeups in a second are as much as that share.
constexpr double bytes_per_work_second = 5 << 20, wakeups_per_work_second = 2000;

cli::Duration pulse_period(const job::HangSpec& hangs) {
  auto least = std::min(hangs.warn.value_or(1h), hangs.timeout.value_or(1h));
  if (hangs.straggler_warn > 0s) least = std::min(least, hangs.straggler_warn);
  return std::clamp<cli::Duration>(least / 20, 100ms, 2s);
}

}  // namespace

LocalRanks::LocalRanks(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
                       workers::WorkerGroup& workers, std::function<void(double, bool)> waited,
                       std::function<void()> left_script)
    : executor_(executor),
      spec_(spec),
      workers_(workers),
      waited_(std::move(waited)),
      left_script_(std::move(left_script)),
      period_(pulse_period(spec.hangs)),
      pulse_alarm_(executor, [this] { take_pulse(); }),
      look_alarm_(executor, [this] { continue_look(); }),
      exits_(executor, spec.grace, workers, [this] { return std::ranges::any_of(ranks_, &WatchedRank::is_debugged); }),
      blind_spots_(executor, spec.hangs, journal, workers,
                   [this](int local_rank) { return !ranks_[local_rank].probes().empty(); }),
      progress_log_(journal) {}

void LocalRanks::begin() {
  ranks_.assign(spec_.workers, {});
  exits_.begin();
  blind_spots_.begin();
  progress_log_.begin();
  look_.reset();
  next_look_.reset();
}

void LocalRanks::add_page(pid_t pid, int memory) {
  add(pid, [&](const process::Vitals& vitals, int /*local_rank*/) { return make_page_probe(vitals, memory); });
}

void LocalRanks::add_python(pid_t pid, LocalSocket socket) {
  add(pid, [&](const process::Vitals& vitals, int local_rank) {
    return make_python_probe(vitals, std::move(socket),
                             {.woke = [this] { wake(); },
                              .cannot_look = std::bind_front(&BlindSpotWatch::warn, &blind_spots_, pid),
                              .exiting = std::bind_front(&LocalRanks::note_exiting, this, local_rank, pid),
                              .hung_up = std::bind_front(&LocalRanks::refresh, this, local_rank)});
  });
}

void LocalRanks::add_heartbeats(pid_t pid, int memory) {
  const auto own = process::read_vitals(pid);
  const auto local_rank = workers_.local_rank_of(pid);
  if (!own || !local_rank) return;
  ranks_.at(*local_rank).heartbeats().add(*own, memory);
  wake();
}

void LocalRanks::add(pid_t pid, const MakeProbe& make) {
  const auto own = process::read_vitals(pid);
  const auto local_rank = workers_.local_rank_of(pid);
  if (!own || !local_rank) return;
  refresh(*local_rank);
  const auto probe = ranks_.at(*local_rank).has_room() ? make(*own, *local_rank) : nullptr;
  if (!probe) return;
  ranks_[*local_rank].add(probe);
  if (probe->has_pulse()) wake();
}

// Not at once, since this can be called while the rank's probes are being sorted out.
void LocalRanks::note_exiting(int local_rank, pid_t pid, bool waits_for_threads) {
  boost::asio::post(executor_, [=, this] {
    const auto probe = ranks_[local_rank].main_probe();
    if (!probe || probe->pid() != pid || local_rank >= std::ssize(workers_.started())) return;
    if (probe->exception()) return exits_.watch(probe, workers_.started()[local_rank].pid, waits_for_threads);
    if (!parting_words(local_rank).empty()) left_script_();
  });
}

// Frameworks such as Hydra print an exception and call sys.exit, which no hook hears of.
std::vector<std::string> LocalRanks::parting_words(int local_rank) const {
  const auto probe = ranks_[local_rank].main_probe();
  if (!probe || probe->exception() || !diagnosis::waits_for_threads(probe->answer().said.stack)) return {};
  const diagnosis::LastWords words = diagnosis::read_output(workers_.started()[local_rank].err->tail(), true);
  return words.is_exception ? words.lines : std::vector<std::string>();
}

void LocalRanks::wake() {
  if (!next_pulse_) pulse_alarm_.set(next_pulse_ = Time::clock::now() + period_);
}

void LocalRanks::refresh(int local_rank) {
  if (local_rank < std::ssize(workers_.started())) ranks_.at(local_rank).refresh(workers_.started()[local_rank]);
}

void LocalRanks::take_pulse() {
  if (!next_pulse_) return;
  // If we were frozen, as by a scheduler that suspends the job, then so were the ranks.
  const bool has_slept = Time::clock::now() > *std::exchange(next_pulse_, std::nullopt) + period_ + 1s;
  const Time earlier = std::exchange(pulsed_, Time::clock::now());
  if (has_slept || workers_.is_suspended()) awake_since_ = pulsed_;
  double longest = 0;
  bool may_rest = !has_slept, has_overrun = false;
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    refresh(local_rank);
    may_rest &= ranks_[local_rank].progressed() < earlier;
    for (const auto& probe : ranks_[local_rank].probes()) {
      if (!probe->has_pulse()) continue;
      wake();
      if (has_slept) probe->restart_wait();
      // A brief answer would replace the detailed one that a look has yet to read.
      if (!look_) probe->pulse();
      if (const auto since = probe->waiting_since()) longest = std::max(longest, seconds_since(*since));
    }
    ranks_[local_rank].note_pulse();
    Heartbeats& heartbeats = ranks_[local_rank].heartbeats();
    if (!heartbeats.has_pages()) continue;
    wake();
    if (has_slept || workers_.is_suspended()) heartbeats.excuse_all();
    const double in_commit = seconds_in_commit(local_rank).value_or(0);
    longest = std::max(longest, in_commit);
    if (in_commit > 0 || ranks_[local_rank].blocked_in_call(answer_freshness()) > 0) heartbeats.excuse_silence();
    const diagnosis::Heartbeat beat = heartbeats.state();
    longest = std::max(longest, beat.silence.value_or(0));
    for (const auto& section : beat.sections) has_overrun |= section.timeout > 0 && section.seconds >= section.timeout;
  }
  progress_log_.consider(ranks_, workers_.assignment());
  waited_(std::max(longest, measure_rest(may_rest)), has_overrun);
}

// Time in which we could not look does not count.
std::optional<double> LocalRanks::seconds_in_commit(int local_rank) const {
  const auto since = keeper_ ? keeper_->waiting_since(local_rank) : std::nullopt;
  return since ? std::optional(seconds_since(std::max(*since, awake_since_))) : std::nullopt;
}

// A Python answers after the pulse that has asked it.
double LocalRanks::answer_freshness() const { return std::chrono::duration<double>(2 * period_ + 1s).count(); }

std::vector<int> LocalRanks::holding_term_in_call(double seconds) const {
  std::vector<int> found;
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    const WatchedRank& rank = ranks_[local_rank];
    if (rank.heartbeats().holds_term() && rank.blocked_in_call(answer_freshness()) >= seconds)
      found.push_back(local_rank);
  }
  return found;
}

// Returns how long all have rested. The processes of ranks that make calls are not looked at.
double LocalRanks::measure_rest(bool may_rest) {
  const std::vector<Usage> usage = may_rest ? measure_usage(true) : std::vector<Usage>();
  const double share = std::min(resting_share, resting_node_share / static_cast<double>(ranks_.size()));
  std::optional<double> shortest;
  std::optional<process::TcpTraffic> traffic;
  for (int local_rank = 0; local_rank < std::ssize(workers_.started()); ++local_rank) {
    WatchedRank& rank = ranks_[local_rank];
    may_rest ? rank.note_work(usage[local_rank], share) : rank.end_rest();
    // This takes longer to find out, so only for a rank that has shown no other sign of life since the last pulse.
    if (may_rest && rank.resting() > std::chrono::duration<double>(period_).count() / 2) {
      if (!traffic) traffic.emplace();
      double bytes = 0;
      for (const pid_t pid : usage[local_rank].processes) {
        const auto [received, sent] = traffic->of(pid);
        bytes += received + sent;
      }
      rank.note_traffic(bytes, share * bytes_per_work_second);
    }
    if (workers_.is_alive(workers_.started()[local_rank].pid))
      shortest = std::min(shortest.value_or(rank.resting()), rank.resting());
  }
  return shortest.value_or(0);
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

void LocalRanks::look_at_idle() {
  membership::SurveyScope scope;
  for (int local_rank = 0; local_rank < std::ssize(ranks_); ++local_rank) {
    if (seconds_since(ranks_[local_rank].progressed()) >= 1)
      scope.stacks.insert(workers_.assignment().first_rank + local_rank);
  }
  look(scope, [](const States& /*states*/) {});
}

diagnosis::Testimony LocalRanks::testimony(int local_rank) {
  refresh(local_rank);
  const workers::StartedWorker& worker = workers_.started().at(local_rank);
  diagnosis::Testimony told = ranks_.at(local_rank).testimony(worker, workers_.is_alive(worker.pid));
  told.state.rank = worker.rank;
  told.step = ranks_[local_rank].heartbeats().last_step();
  if (!workers_.is_alive(worker.pid)) progress_log_.write(ranks_, workers_.assignment());
  return told;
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
    ranks_[local_rank].overlook_work();
    const bool for_stack = scope.all_stacks || scope.stacks.contains(workers_.assignment().first_rank + local_rank);
    for (const auto& probe : ranks_[local_rank].probes()) probe->ask(for_stack);
  }
}

void LocalRanks::continue_look() {
  if (!look_) return;
  look_alarm_.set(Time::clock::now() + look_interval);
  if (!look_->cpu_percents) ask_probes();
  if (!look_->states) {
    bool is_ready = true;
    for (const WatchedRank& rank : ranks_) {
      for (const auto& probe : rank.probes()) is_ready &= probe->is_ready();
    }
    if (!is_ready) return;
    read_answers();
  }
  if (Time::clock::now() < give_up_names_at_) {
    if (names_.wait_for(0s) != std::future_status::ready) return;
    give_up_names_at_ = {};
    for (auto& [local_rank, stack] : names_.get()) {
      ranks_[local_rank].keep_stack(stack);
      (*look_->states)[local_rank].said.stack = std::move(stack);
    }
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

std::vector<Usage> LocalRanks::measure_usage(bool with_work) const {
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
    sum.has_runnable_process |= each.state == 'R';
    if (each.pid == each.session) sum.state = each.state;
    sum.processes.push_back(each.pid);
    if (!with_work) continue;
    const process::Effort effort = process::read_effort(each.pid);
    sum.work_seconds += each.cpu_seconds + (effort.bytes_read + effort.bytes_written) / bytes_per_work_second +
                        effort.wakeups / wakeups_per_work_second;
  }
  return usage;
}

diagnosis::RankState LocalRanks::state_of(int local_rank, const Usage& usage, std::vector<std::uint64_t>& addresses) {
  refresh(local_rank);
  const auto& started = workers_.started();
  const pid_t worker = local_rank < std::ssize(started) ? started[local_rank].pid : 0;
  diagnosis::RankState state = ranks_[local_rank].state(workers_.is_alive(worker), usage, addresses);
  state.rank = workers_.assignment().first_rank + local_rank;
  state.node = workers_.assignment().node_rank;
  state.host = spec_.hostname;
  state.has_finished = workers_.has_finished(state.rank);
  if (const auto waited = seconds_in_commit(local_rank); waited && state.condition == diagnosis::Condition::running) {
    state.said.wait = {.operation = "commit"};
    state.waited = *waited;
    state.answered = true;
  }
  if (state.inspected) state.parting_words = parting_words(local_rank);
  if (state.pid == 0) state.pid = worker;
  return state;
}

}  // namespace idistrun::inspect
