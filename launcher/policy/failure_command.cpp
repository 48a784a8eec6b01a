#include "launcher/policy/failure_command.hpp"

#include <utility>

#include "launcher/output/message.hpp"
#include "rendezvous/protocol/wording.hpp"

namespace idistrun::policy {
namespace {

using membership::Finish, membership::Reason;

constexpr std::size_t waiting_limit = 16;

bool is_requested(const Finish& result) {
  using enum Reason::Kind;
  const Reason::Kind kind = root_cause(result).kind;
  return result.kind != Finish::Kind::too_few_nodes &&
         (kind == interrupted || kind == time_limit || kind == paused || kind == node_left);
}

}  // namespace

void FailureCommand::report(const membership::Setback& setback) {
  enqueue(setback.report, setback.reason, setback.code, false);
  advance();
}

// All nodes that lose their coordinator come to the same result, each by itself. The first of them speaks for all.
bool FailureCommand::is_ours(const Finish& result) const {
  if (!start_ || spec_.rendezvous.is_elastic || result.reason.kind != Reason::Kind::node_lost) return true;
  const membership::NodeAssignment& coordinator = start_->coordinator;
  if (result.reason.host != coordinator.host || start_->place.node_rank == coordinator.node_rank) return true;
  return start_->place.node_rank == (coordinator.node_rank == 0 ? 1 : 0);
}

void FailureCommand::close(const Finish& result, bool was_told, std::function<void()> done) {
  closed_ = std::move(done);
  // Whoever has asked for the end does not wait for a backlog.
  if (result.code != 0 && is_requested(result)) waiting_.clear();
  if (result.code != 0 && !was_told && !is_requested(result) && is_ours(result))
    enqueue(describe(result), result.reason, result.code, true);
  advance();
}

void FailureCommand::stop_waiting() {
  if (!closed_) return;
  waiting_.clear();
  runner_.cancel();
  advance();
}

void FailureCommand::enqueue(const std::string& report, const Reason& reason, int code, bool ends_job) {
  if (!spec_.policy.on_failure) return;
  if (waiting_.size() == waiting_limit) {
    waiting_.pop_front();
    journal_.log(events::LogLevel::warn, "--on-failure is slower than the failures come, and misses one");
  }
  waiting_.push_back(
      {.input = output::message_lines(report),
       .variables = {{"IDIST_FAILURE_CODE", std::to_string(code)},
                     {"IDIST_FAILURE_NODE", reason.host},
                     {"IDIST_FAILURE_RANK", reason.rank == membership::unstated ? "" : std::to_string(reason.rank)},
                     {"IDIST_FAILURE_IS_FINAL", ends_job ? "1" : "0"}},
       .is_shown = true});
}

void FailureCommand::advance() {
  if (runner_.is_running()) return;
  if (waiting_.empty()) return closed_ ? std::exchange(closed_, nullptr)() : void();
  const CommandRunner::Run run = std::move(waiting_.front());
  waiting_.pop_front();
  runner_.start(*spec_.policy.on_failure, run, [this](const std::string& fault) {
    // The verdict is a launcher's last event.
    if (!fault.empty()) closed_ ? journal_.log(events::LogLevel::warn, fault) : journal_.warn(fault);
    advance();
  });
}

}  // namespace idistrun::policy
