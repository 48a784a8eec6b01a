#include "launcher/remote/outcome.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "runtime/base/stop_request.hpp"

namespace idistrun::remote {
namespace {

constexpr std::size_t messages_remembered = 1000;
constexpr std::size_t failures_shown = 10;

// Without the node's name before a report that names its own culprit.
std::string as_verdict(const std::string& text) {
  const auto start = text.find("root cause:");
  return start == text.find(": ") + 2 ? text.substr(start) : text;
}

}  // namespace

std::optional<std::string> JobOutcome::hear(const control::NodeReport& report, int process) {
  using Kind = control::NodeReport::Kind;
  switch (report.kind) {
    case Kind::of_node:
      return report.text;
    case Kind::of_job: {
      if (messages_.size() == messages_remembered && !messages_.contains(report.text)) messages_.clear();
      Repeats& repeats = messages_[report.text];
      if (++repeats.heard[report.node] <= repeats.shown) break;
      ++repeats.shown;
      return report.text;
    }
    case Kind::started:
      started_.insert(report.node);
      break;
    case Kind::culprit:
      culprits_[report.node] = report.code;
      break;
    case Kind::verdict:
      verdicts_[report.node] = {report.code, report.text};
      if (const auto culprit = culprits_.extract(report.node)) verdicts_[report.node].rank = culprit.mapped();
      if (started_.contains(report.node)) finishers_.insert(process);
      break;
    case Kind::stream_end:
      ++ended_streams_[report.node];
      break;
    case Kind::lost_output:
      if (!lost_output_) lost_output_ = {report.code, report.text};
      break;
    case Kind::gave_up:
    case Kind::left:
      // With ssh there are other hosts to try. Under srun, a node that fails this early may be the one that listens.
      if (!spec_.first.rendezvous.is_elastic || (spec_.uses_srun() && !has_started())) {
        fail(report.text, report.code);
        break;
      }
      if (report.kind == Kind::left) last_leaver_ = {report.code, as_verdict(report.text)};
      return spec_.uses_srun() && verdicts_.empty() ? std::optional(report.text) : std::nullopt;
    default:
      break;
  }
  return std::nullopt;
}

std::optional<std::string> JobOutcome::process_ended(int index, int code) {
  const bool is_srun = spec_.uses_srun();
  const bool is_elastic = spec_.first.rendezvous.is_elastic;
  const std::string loss = is_srun ? fmt::format("srun ended with code {}", code)
                                   : fmt::format("the connection to {} ended with code {}",
                                                 is_elastic ? "a host" : spec_.nodes[index].host.name, code);
  // A verdict can overtake the output before it. Only a clean end shows that all of that has come.
  if (code != 0 && (!is_elastic || (!is_srun && finishers_.contains(index)))) doubt_output(loss);
  const auto is_cut = [this](int node) { return verdicts_.contains(node) && !has_all_output(node); };
  if (is_srun && std::ranges::any_of(started_, is_cut)) doubt_output(loss);
  if (!is_srun && is_elastic) return std::nullopt;  // the Fleet reports those
  if (is_doomed() || (is_srun ? !verdicts_.empty() : verdicts_.contains(index))) return std::nullopt;
  if (!has_started()) {
    fail(loss + " before the job started");
    return std::nullopt;
  }
  if (first_loss_.empty()) first_loss_ = loss;
  return is_srun ? std::nullopt : std::optional(loss + "; that node kills its workers by itself");
}

void JobOutcome::doubt_output(const std::string& cause) {
  if (lost_output_) return;
  lost_output_ = {idist::exit_codes::launcher_failure,
                  "root cause: " + cause + "; the workers succeeded, but some of their output may be lost"};
}

void JobOutcome::fail(const std::string& reason, int code) { failures_.push_back({code, reason}); }

void JobOutcome::interrupt(int signal) {
  if (!is_doomed()) fail("interrupted before the job started", idist::exit_codes::of_signal(signal));
}

void JobOutcome::give_up() {
  if (first_loss_.empty()) first_loss_ = "the job did not stop when it was told to";
  doubt_output("the remote launcher stopped waiting for its nodes");
}

JobOutcome::Result JobOutcome::result() const {
  const Result result = jobs_result();
  return result.code == 0 ? lost_output_.value_or(result) : result;
}

JobOutcome::Result JobOutcome::jobs_result() const {
  if (is_pausing_ && !has_started()) {
    return {idist::stop_request::exit_code,
            "stopped on request: SIGUSR1 came before the job started; start the job again to go on"};
  }
  if (is_doomed()) {
    Result result = failures_.front();
    for (std::size_t i = 1; i < std::min(failures_.size(), failures_shown); ++i) {
      if (result.text.find(failures_[i].text) == std::string::npos) result.text += "\n" + failures_[i].text;
    }
    return result;
  }
  // Nodes differ only if they have lost each other. The lowest is the likeliest to have been with the coordinator.
  if (!verdicts_.empty()) return verdicts_.begin()->second;
  if (last_leaver_) return *last_leaver_;
  const std::string loss = first_loss_.empty() ? "the connection to every host of the job has ended" : first_loss_;
  return {idist::exit_codes::launcher_failure, "root cause: " + loss + ", and no node reported a result"};
}

}  // namespace idistrun::remote
