#include "launcher/events/ruling.hpp"

#include <nlohmann/json.hpp>

#include "launcher/diagnosis/json_text.hpp"
#include "launcher/diagnosis/verdict.hpp"
#include "runtime/base/exit_codes.hpp"
#include "runtime/base/stop_request.hpp"

namespace idistrun::events {
namespace {

using nlohmann::json;

static_assert(membership::pause_code == idist::stop_request::exit_code);
static_assert(membership::time_limit_code == idist::exit_codes::time_limit);
static_assert(membership::rendezvous_failure_code == idist::exit_codes::launcher_failure);

std::string details_of(const diagnosis::Verdict& verdict) {
  json details{{"host", verdict.host}};
  if (!verdict.culprit) return diagnosis::json_text(details);
  const diagnosis::Finding& culprit = *verdict.culprit;
  details["rank"] = culprit.rank;
  if (const auto& record = culprit.record) {
    const json extra{{"py_callstack", record->callstack}, {"timestamp", record->timestamp}};
    const int code = culprit.signal != 0 ? -culprit.signal : culprit.exit_code;
    details["error_file"] =
        diagnosis::json_text({{"message", {{"message", record->message}, {"extraInfo", extra}, {"errorCode", code}}}});
  }
  return diagnosis::json_text(details);
}

// TERM alone does not count, since it may have been meant for a node that leaves.
bool is_pause(const diagnosis::Finding& finding, bool had_pause_signal) {
  if (finding.cause == diagnosis::Cause::ended_by_request) return true;
  if (finding.cause == diagnosis::Cause::paused_on_request && finding.request != SIGTERM) return true;
  return had_pause_signal && diagnosis::is_pause(finding.cause);
}

}  // namespace

membership::Ruling rule(const membership::Ending& ending) {
  diagnosis::Case facts{.restarts = ending.restarts};
  for (const std::string& evidence : ending.evidence) facts.nodes.push_back(diagnosis::decode(evidence));
  for (const auto& [place, how] : ending.lost) {
    facts.lost.push_back({place.host, place.node_rank, place.first_rank, place.workers, how});
  }
  if (const auto& interruption = ending.interruption; interruption && !interruption->after_failure) {
    facts.interruption = {interruption->host, interruption->request.signal, interruption->request.time_limit};
  }
  const diagnosis::Verdict verdict = diagnosis::decide(facts);
  membership::Ruling ruling{{verdict.exit_code, verdict.text, details_of(verdict)}, verdict.restart_reason};
  if (const auto& culprit = verdict.culprit; culprit && diagnosis::is_certain(culprit->cause)) {
    ruling.blamed_rank = culprit->rank;
    ruling.could_not_start = culprit->cause == diagnosis::Cause::could_not_start;
  }
  for (const diagnosis::Evidence& node : facts.nodes) {
    ruling.finished_workers += static_cast<int>(node.finished.size());
    for (const diagnosis::Finding& each : node.suspects) ruling.is_pause |= is_pause(each, ending.had_pause_signal);
  }
  return ruling;
}

Blame blame_in(const membership::Finish& result) {
  try {
    const json details = json::parse(result.details);
    Blame blame{.host = details.value("host", ""), .error_file = details.value("error_file", "")};
    if (details.contains("rank")) blame.rank = details.at("rank").get<int>();
    return blame;
  } catch (const json::exception&) {
    return {};  // A refusal or a timeout blames nobody.
  }
}

}  // namespace idistrun::events
