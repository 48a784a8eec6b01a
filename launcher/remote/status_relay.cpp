#include "launcher/remote/status_relay.hpp"

#include <nlohmann/json.hpp>

#include "launcher/inspect/status_answer.hpp"
#include "launcher/process/spawn.hpp"
#include "rendezvous/protocol/json.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::remote {
namespace {

constexpr std::size_t status_callers_limit = 64;

}  // namespace

StatusRelay::StatusRelay(const boost::asio::any_io_executor& executor, const job::RemoteSpec& spec,
                         events::Journal& journal, const output::OutputSinks& sinks, ProcessPool& processes)
    : spec_(spec),
      sinks_(sinks),
      processes_(processes),
      listener_(executor, status_callers_limit,
                [this](const inspect::Caller& caller, pid_t /*pid*/) { greet(caller); }),
      alarm_(executor, [this] { advance(); }),
      // Under srun, the job is named after a step that does not exist yet.
      run_id_(spec.uses_srun() ? spec.request.line.settings.text("rdzv-id", "none") : spec.first.rendezvous.run_id) {
  try {
    listener_.open();
  } catch (const std::system_error& error) {
    journal.warn("going on without --status on this machine: " + process::explain_shortage(error.code()));
  }
}

void StatusRelay::hear(int process, const control::NodeReport& report) {
  if (report.kind == control::NodeReport::Kind::started) run_id_ = report.text;
  rounds_.hear(process, report, StatusRounds::Time::clock::now());
  advance();
}

void StatusRelay::ended(int process) {
  rounds_.ended(process);
  advance();
}

void StatusRelay::greet(const inspect::Caller& caller) {
  using inspect::StatusRequest;
  const auto greeting = idist::unix_socket::receive(caller->native_handle(), 1);
  if (!greeting || greeting->text.empty()) return;
  const auto request = static_cast<StatusRequest>(greeting->text.front());
  if (request != StatusRequest::ranks && request != StatusRequest::stacks)
    return inspect::send_answer(caller, membership::wire::json_text(own_answer()));
  const auto round = rounds_.begin(request == StatusRequest::stacks, StatusRounds::Time::clock::now());
  if (!round) return refuse(caller, "too many calls of --status and --stacks are under way; try again");
  callers_[*round] = caller;
  advance();
}

void StatusRelay::advance() {
  for (const StatusRounds::Action& action : rounds_.advance(StatusRounds::Time::clock::now()))
    std::visit([this](const auto& each) { perform(each); }, action);
  alarm_.set(rounds_.deadline());
}

void StatusRelay::perform(const StatusRounds::Ask& action) {
  processes_.offer(action.process, control::as_frame(action.question));
}

void StatusRelay::perform(const StatusRounds::Conclude& action) {
  const inspect::Caller caller = std::move(callers_.extract(action.round).mapped());
  switch (action.kind) {
    case StatusRounds::Conclude::Kind::answered:
      return inspect::send_answer(caller, action.answer);
    case StatusRounds::Conclude::Kind::no_workers:
      return inspect::send_answer(caller, membership::wire::json_text(own_answer()));
    case StatusRounds::Conclude::Kind::too_large:
      return refuse(caller, "the answer is too large to pass on to this machine; ask on one of the job's nodes");
    case StatusRounds::Conclude::Kind::silence:
      return refuse(caller, sinks_.is_holding_back()
                                ? "the nodes' answers wait behind the job's output, which nobody reads; read it, or "
                                  "ask on one of the job's nodes"
                                : "none of the job's nodes answers; they may be down, or cut off from this machine");
  }
}

nlohmann::json StatusRelay::own_answer() const {
  nlohmann::json job = inspect::describe_job(spec_.first, {.node_count = 0, .world_size = 0}, began_);
  job["run_id"] = run_id_;
  return {{"job", job},
          {"remote_job", control::make_mark(spec_.id)},
          {"is_remote_launcher", true},
          {"ranks", nlohmann::json::array()}};
}

void StatusRelay::refuse(const inspect::Caller& caller, const std::string& error) const {
  nlohmann::json answer = own_answer();
  answer["error"] = error;
  inspect::send_answer(caller, membership::wire::json_text(answer));
}

}  // namespace idistrun::remote
