// The options that say what a job does about failures and stragglers.
#include <climits>

#include "launcher/plan/plan.hpp"

namespace idistrun::plan {
namespace {

std::optional<job::UserCommand> plan_command(const cli::Settings& settings, const std::string& option,
                                             cli::Duration timeout, std::vector<std::string>& notices) {
  const auto line = settings.find(option), limit = settings.find(option + "-timeout");
  if (limit) timeout = limit->duration();
  if (limit && timeout == cli::Duration()) limit->reject("expected a time above zero, such as 30s");
  if (limit && !line) notices.push_back(limit->origin + " has no effect without --" + option);
  if (!line) return std::nullopt;
  return job::UserCommand{"--" + option, line->value, timeout};
}

std::set<int> exit_codes_in(const cli::Setting& list) {
  std::set<int> codes;
  for (const std::string& item : cli::split(list.value, ',')) {
    const std::size_t dash = item.find('-');
    const auto low = cli::parse_integer(item.substr(0, dash), 1, 255);
    const auto high = dash == std::string::npos ? low : cli::parse_integer(item.substr(dash + 1), 1, 255);
    if (!low || !high || *high < *low) list.reject("expected exit codes from 1 to 255, such as 2,64-78");
    for (int code = *low; code <= *high; ++code) codes.insert(code);
  }
  return codes;
}

void plan_stragglers(const cli::Settings& settings, job::JobSpec& spec) {
  const auto window = settings.find("straggler-warn");
  spec.hangs.straggler_warn = window ? window->duration() : std::chrono::seconds(60);
  const bool is_watched = spec.hangs.straggler_warn > cli::Duration();
  if (is_watched && spec.hangs.straggler_warn < std::chrono::seconds(1))
    window->reject("expected at least 1s, or 0 for never");
  if (!settings.is_on("swap-stragglers")) return;
  if (!is_watched) window->reject("--swap-stragglers needs stragglers to be found; leave one of them out");
  spec.hangs.swaps_stragglers = spec.rendezvous.is_elastic;
  if (!spec.rendezvous.is_elastic)
    spec.notices.emplace_back("--swap-stragglers has no effect in a job without spares; give --nnodes MIN:MAX");
}

}  // namespace

void plan_policy(const cli::Settings& settings, job::JobSpec& spec) {
  using namespace std::chrono_literals;
  job::PolicySpec& policy = spec.policy;
  const auto pause = settings.find("restart-backoff"), limit = settings.find("same-failure-limit");
  policy.longest_restart_pause = pause ? pause->duration() : 10s;
  policy.same_failure_limit = limit ? limit->integer(0, INT_MAX) : 3;
  if (policy.same_failure_limit == 1) limit->reject("one failure is no repeat; give 2 or more, or 0 for no limit");
  if (const auto codes = settings.find("fatal-exit-codes")) policy.fatal_codes = exit_codes_in(*codes);
  policy.health_check = plan_command(settings, "health-check", 5min, spec.notices);
  policy.on_failure = plan_command(settings, "on-failure", 30s, spec.notices);
  plan_stragglers(settings, spec);
}

}  // namespace idistrun::plan
