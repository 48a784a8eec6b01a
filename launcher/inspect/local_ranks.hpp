// Polls this node's ranks every few seconds (a pulse), and only while some process of theirs can make calls, so a job
// of other programs costs nothing. On request it reads their whole state (a look).
#pragma once

#include <functional>
#include <future>

#include "launcher/inspect/blind_spot_watch.hpp"
#include "launcher/inspect/exit_watch.hpp"
#include "launcher/inspect/progress_log.hpp"
#include "launcher/inspect/symbols.hpp"
#include "launcher/inspect/watched_rank.hpp"
#include "launcher/state/keeper.hpp"
#include "launcher/workers/worker_group.hpp"
#include "rendezvous/protocol/notes.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class LocalRanks {
 public:
  using States = std::vector<diagnosis::RankState>;  // by local rank

  // After each pulse, `waited` gets the longest that any rank has been in one call, or silent, or that all have
  // rested, and whether a section has outlasted its timeout.
  // `left_script` is called while a rank has parting words.
  LocalRanks(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
             workers::WorkerGroup& workers, std::function<void(double seconds, bool has_overrun)> waited,
             std::function<void()> left_script);

  // Looks that are under way end without an answer.
  void begin();

  // These ignore a process that belongs to no worker.
  void add_page(pid_t pid, int memory);
  void add_python(pid_t pid, LocalSocket socket);
  void add_heartbeats(pid_t pid, int memory);

  const std::vector<WatchedRank>& watched() const { return ranks_; }
  // No probe sees that wait, but the keeper does.
  void follow_commits(const state::Keeper& keeper) { keeper_ = &keeper; }

  // No limit holds for the job while the result is held.
  std::shared_ptr<void> begin_debugging(int local_rank) { return ranks_.at(local_rank).begin_debugging(); }
  // Those that put off SIGTERM, and have been in one call for this long.
  std::vector<int> holding_term_in_call(double seconds) const;

  // `done` is called within a few seconds, whatever state the workers are in.
  void look(const membership::SurveyScope& scope, std::function<void(States)> done);
  // Reads the stacks of ranks that make no calls, for their testimony.
  void look_at_idle();
  diagnosis::Testimony testimony(int local_rank);

 private:
  using Time = Probe::Time;

  struct Look {
    membership::SurveyScope scope;
    std::vector<std::function<void(States)>> askers;
    Time began;
    std::vector<Usage> usage;
    std::optional<std::vector<double>> cpu_percents;  // measured before the workers are asked, which costs them some
    std::optional<States> states;                     // once only the names in their stacks are missing
  };

  using MakeProbe = std::function<std::shared_ptr<Probe>(const process::Vitals&, int local_rank)>;

  void add(pid_t pid, const MakeProbe& make);
  void wake();
  void note_exiting(int local_rank, pid_t pid, bool waits_for_threads);
  std::vector<std::string> parting_words(int local_rank) const;
  void take_pulse();
  std::optional<double> seconds_in_commit(int local_rank) const;
  double answer_freshness() const;
  void refresh(int local_rank);
  double measure_rest(bool may_rest);

  void start_look();
  void continue_look();
  void ask_probes();
  void read_answers();
  std::vector<Usage> measure_usage(bool with_work = false) const;
  diagnosis::RankState state_of(int local_rank, const Usage& usage, std::vector<std::uint64_t>& addresses);

  boost::asio::any_io_executor executor_;
  const job::JobSpec& spec_;
  const workers::WorkerGroup& workers_;
  std::function<void(double, bool)> waited_;
  std::function<void()> left_script_;
  cli::Duration period_;
  net::Alarm pulse_alarm_;
  net::Alarm look_alarm_;
  ExitWatch exits_;
  BlindSpotWatch blind_spots_;

  ProgressLog progress_log_;
  const state::Keeper* keeper_ = nullptr;
  std::vector<WatchedRank> ranks_;
  std::optional<Time> next_pulse_;
  std::optional<Look> look_, next_look_;
  std::future<NamedStacks> names_;
  Time give_up_names_at_;
  Time pulsed_;
  Time awake_since_;
};

}  // namespace idistrun::inspect
