#include "launcher/events/journal.hpp"

#include <fmt/format.h>

#include <utility>

#include "launcher/diagnosis/quantities.hpp"
#include "rendezvous/protocol/wording.hpp"
#include "runtime/base/signal_names.hpp"

namespace idistrun::events {
namespace {

LoggedCause::Kind logged_kind(membership::Reason::Kind kind) {
  using enum membership::Reason::Kind;
  switch (kind) {
    case worker_failed:
    case could_not_start:
      return LoggedCause::Kind::worker_failed;
    case hang:
      return LoggedCause::Kind::hang;
    case node_lost:
    case node_silent:
    case coordinator_lost:
    case coordinator_replaced:
      return LoggedCause::Kind::node_lost;
    case node_left:
      return LoggedCause::Kind::node_left;
    case nodes_joined:
      return LoggedCause::Kind::node_joined;
    case straggler:
      return LoggedCause::Kind::straggler;
    case interrupted:
    case time_limit:
    case paused:
      return LoggedCause::Kind::stopped;
    default:
      return LoggedCause::Kind::other;
  }
}

LoggedCause logged_cause(const membership::Reason& reason) {
  return {.kind = logged_kind(reason.kind),
          .node = reason.host,
          .rank = reason.rank == membership::unstated ? std::nullopt : std::optional(reason.rank),
          .stall_seconds = std::chrono::duration<double>(reason.stall).count()};
}

}  // namespace

Journal::Journal(const job::JobSpec& spec, output::OutputSinks& sinks, int events)
    : sinks_(sinks),
      upstream_(spec.control ? std::make_optional<UpstreamSink>(spec, sinks) : std::nullopt),
      console_(spec, sinks.err(), upstream_ ? &*upstream_ : nullptr) {
  if (events >= 0) log_.emplace(spec, sinks, events, upstream_ ? &*upstream_ : nullptr);
}

void Journal::emit(const JobEvent& event) {
  if (upstream_) upstream_->take(event);
  console_.take(event);
  if (log_) log_->take(event);
  if (observer_) observer_(event);
}

void Journal::warn(const membership::Reason& reason, bool is_of_job) {
  emit(Warned{.text = describe(reason), .cause = logged_cause(reason), .is_of_job = is_of_job});
}

void Journal::generation_started(const membership::Start& start) {
  generation_ = start.generation;
  const std::string reason = describe(start.reason);
  if (start.is_regrouping || start.reason) {
    const std::string lead = start.is_regrouping ? fmt::format("generation {} regroups with {}", start.generation,
                                                               diagnosis::counted(start.node_count, "node"))
                                                 : fmt::format("restart {} of {}", start.restarts, start.max_restarts);
    emit(Warned{lead + ": " + reason, logged_cause(start.reason), /*announces_generation=*/true, /*is_of_job=*/true});
  }
  const GenerationLayout layout{.generation = start.generation,
                                .restarts = start.restarts,
                                .nodes = start.node_count,
                                .world_size = start.world_size,
                                .node_rank = start.place.node_rank,
                                .first_rank = start.place.first_rank,
                                .workers = start.place.workers};
  emit(GenerationStarted{layout, start.coordinator.host, reason, logged_cause(start.reason)});
}

void Journal::worker_ended(const diagnosis::Finding& finding, const process::Exit& exit) {
  emit(WorkerExited{.generation = generation_,
                    .rank = finding.rank,
                    .pid = exit.pid,
                    .code = exit.signal == 0 ? std::optional(exit.code) : std::nullopt,
                    .signal = exit.signal == 0 ? std::nullopt : std::optional(idist::signal_name(exit.signal)),
                    .cpu_seconds = exit.cpu_seconds,
                    .peak_memory_bytes = exit.peak_memory_bytes,
                    .how = finding.what.empty() ? "exited with code 0" : finding.what});
}

Finished Journal::finished(const membership::Finish& result) {
  const LoggedCause cause = logged_cause(root_cause(result));
  const Finished verdict{.code = result.code,
                         .text = describe(result),
                         .node = cause.node.empty() ? std::nullopt : std::optional(cause.node),
                         .rank = cause.rank,
                         .cause = cause,
                         .left_job = result.kind == membership::Finish::Kind::left,
                         .node_only = result.node_only};
  emit(verdict);
  return verdict;
}

void Journal::close(int code, std::function<void(int)> done) {
  sinks_.flush([this, code, done = std::move(done)] {
    const std::optional<output::OutputLoss> loss = sinks_.loss();
    if (loss) emit(OutputLost{loss->code, OutputLost::verdict(loss->cause), loss->cause, code == 0});
    if (log_) log_->flush();
    sinks_.flush([done, code = loss && code == 0 ? loss->code : code] { done(code); });
  });
}

}  // namespace idistrun::events
