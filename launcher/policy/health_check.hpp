// --health-check: the user's test of this node, before it joins an elastic job and before each start of its workers.
// A node of any other job joins first, so that all nodes hear the verdict and none waits for it in vain.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "launcher/diagnosis/finding.hpp"
#include "launcher/events/journal.hpp"
#include "launcher/job/worker.hpp"
#include "launcher/policy/command_runner.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::policy {

// Must live as long as the event loop runs. Each call answers at once if no check is due.
class HealthCheck {
 public:
  using Done = std::function<void(const std::optional<job::StartError>& error)>;

  HealthCheck(const CommandContext& context, events::Journal& journal)
      : spec_(context.spec),
        journal_(journal),
        runner_(context),
        time_limit_alarm_(context.executor, [this] { skip_joining_check(); }) {}

  void start(workers::WorkerGroup& workers) {
    if (!spec_.policy.health_check) return;
    runner_.run_beside(workers);
    if (spec_.time_limit) time_limit_alarm_.set(net::Alarm::Time::clock::now() + *spec_.time_limit);
  }

  void before_joining(Done done) {
    if (!spec_.rendezvous.is_elastic || skips_joining_check_) return done(std::nullopt);
    join_ = std::move(done);
    check([this](const auto& error) { std::exchange(join_, nullptr)(error); });
  }

  void before_workers(const job::RankAssignment& assignment, Done done) {
    if (spec_.rendezvous.is_elastic && assignment.generation == 0) return done(std::nullopt);
    first_rank_ = assignment.first_rank;
    check([this, done = std::move(done)](const std::optional<job::StartError>& error) {
      // If the job goes on without this node, no verdict says why.
      if (error && spec_.rendezvous.is_elastic) journal_.warn(error->text);
      done(error);
    });
  }

  // For a node that is about to end, which it can only do as a member. A check that is under way counts as passed.
  void skip_joining_check() {
    skips_joining_check_ = true;
    if (!join_) return;
    runner_.cancel();
    std::exchange(join_, nullptr)(std::nullopt);
  }

  // If a check before workers is under way, they never start, and count as ended by the signal.
  std::optional<diagnosis::Evidence> cut_short(int signal, bool is_stop) {
    if (!runner_.is_running() || !first_rank_) return std::nullopt;
    runner_.cancel();
    diagnosis::Evidence evidence{.host = spec_.hostname};
    for (int rank = *first_rank_; rank < *first_rank_ + spec_.workers; ++rank)
      evidence.add(diagnosis::examine({.rank = rank, .signal = signal, .stop_signal = is_stop ? signal : 0}));
    return evidence;
  }

  void cancel() {
    join_ = nullptr;
    runner_.cancel();
  }

 private:
  void check(Done done) {
    if (!spec_.policy.health_check) return done(std::nullopt);
    journal_.detail("running --health-check");
    runner_.start(*spec_.policy.health_check, {}, [done = std::move(done)](const std::string& fault) {
      if (fault.empty()) return done(std::nullopt);
      done(job::StartError{idist::exit_codes::launcher_failure, fault + "; repair this node, or leave it out"});
    });
  }

  const job::JobSpec& spec_;
  events::Journal& journal_;
  CommandRunner runner_;
  net::Alarm time_limit_alarm_;
  Done join_;  // while the check before joining runs
  bool skips_joining_check_ = false;
  std::optional<int> first_rank_;  // nothing before this node has had a place
};

}  // namespace idistrun::policy
