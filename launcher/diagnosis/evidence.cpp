#include "launcher/diagnosis/evidence.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "launcher/diagnosis/json_text.hpp"
#include "runtime/base/exit_codes.hpp"

namespace idistrun::diagnosis {

using nlohmann::json;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Record, message, callstack, timestamp)

namespace {

constexpr int depth_limit = 6;

json to_object(const Finding& f) {
  json object{{"cause", f.cause},   {"rank", f.rank}, {"pid", f.pid},     {"exit_code", f.exit_code},
              {"signal", f.signal}, {"what", f.what}, {"lines", f.lines}, {"log", f.log}};
  if (!f.host.empty()) object["host"] = f.host;
  if (f.request != 0) object["request"] = f.request;
  if (f.record) object["record"] = *f.record;
  return object;
}

int number_in(const json& number, int low, int high) {
  if (!number.is_number_integer() || number.get<double>() < low || number.get<double>() > high) {
    throw std::out_of_range("a number");
  }
  return number.get<int>();
}

int natural(const json& number) { return number_in(number, 0, 1 << 30); }

std::vector<int> ranks_in(const json& list) {
  std::vector<int> ranks;
  std::ranges::transform(list.get_ref<const json::array_t&>(), std::back_inserter(ranks), natural);
  return ranks;
}

Finding to_finding(const json& object) {
  Finding finding{.cause = static_cast<Cause>(number_in(object.at("cause"), 1, static_cast<int>(Cause::watchdog))),
                  .rank = natural(object.at("rank")),
                  .pid = natural(object.at("pid")),
                  .signal = number_in(object.at("signal"), 0, 127)};
  finding.exit_code = number_in(object.at("exit_code"), finding.signal == 0 ? 1 : 0, 255);
  object.at("what").get_to(finding.what);
  object.at("lines").get_to(finding.lines);
  object.at("log").get_to(finding.log);
  finding.host = object.value("host", "");
  if (object.contains("request")) finding.request = number_in(object.at("request"), 1, 127);
  if (object.contains("record")) finding.record = object.at("record").get<Record>();
  return finding;
}

}  // namespace

void Evidence::add(Finding finding) {
  if (finding.cause == Cause::none && finding.unprompted) finished.push_back(finding.rank);
  if (finding.cause == Cause::none) return;
  (is_certain(finding.cause) ? failed : followed).push_back(finding.rank);
  if (finding.cause == Cause::killed_after_stop) killed.push_back(finding.rank);
  if (is_pause(finding.cause)) paused.push_back(finding.rank);
  if (std::ranges::count(suspects, finding.cause, &Finding::cause) == 0) suspects.push_back(std::move(finding));
}

std::string encode(const Evidence& evidence) {
  json object{{"host", evidence.host},     {"failed", evidence.failed}, {"followed", evidence.followed},
              {"killed", evidence.killed}, {"paused", evidence.paused}, {"finished", evidence.finished}};
  json& suspects = object["suspects"] = json::array();
  for (const Finding& finding : evidence.suspects) suspects.push_back(to_object(finding));
  return json_text(object);
}

Evidence decode(std::string_view text) {
  Evidence evidence;
  try {
    const json object = json::parse(
        text, [](int depth, json::parse_event_t /*event*/, json& /*parsed*/) { return depth <= depth_limit; });
    object.at("host").get_to(evidence.host);
    evidence.failed = ranks_in(object.at("failed"));
    evidence.followed = ranks_in(object.at("followed"));
    evidence.finished = ranks_in(object.at("finished"));
    evidence.killed = ranks_in(object.at("killed"));
    if (object.contains("paused")) evidence.paused = ranks_in(object.at("paused"));
    for (const json& suspect : object.at("suspects")) evidence.suspects.push_back(to_finding(suspect));
  } catch (const std::exception&) {
    evidence = {.host = "an unknown node"};
    evidence.add({.cause = Cause::could_not_start,
                  .exit_code = idist::exit_codes::launcher_failure,
                  .what = "or another rank ended in a way that its launcher's report does not show"});
  }
  return evidence;
}

}  // namespace idistrun::diagnosis
