// horovodrun's elastic options, which state a job's bounds in workers.
#include <fmt/format.h>

#include <algorithm>
#include <climits>

#include "launcher/plan/plan.hpp"

namespace idistrun::plan {

using namespace std::chrono_literals;

std::optional<cli::Setting> elastic_option(const cli::Settings& settings) {
  for (const char* name : {"host-discovery-script", "min-np", "max-np"}) {
    if (auto setting = settings.find(name)) return setting;
  }
  return std::nullopt;
}

void plan_worker_bounds(const cli::Settings& settings, job::RendezvousSpec& spec) {
  const auto wanted = settings.find("num-proc"), least = settings.find("min-np"), most = settings.find("max-np");
  if (wanted) spec.min_workers = spec.first_workers = wanted->integer(1, INT_MAX);
  if (least) spec.min_workers = least->integer(1, INT_MAX);
  spec.first_workers = std::max(spec.first_workers, spec.min_workers);
  if (!most) return;
  spec.max_workers = most->integer(1, INT_MAX);
  if (spec.max_workers < spec.first_workers) {
    most->reject(fmt::format("it must be at least -np and --min-np, which ask for {}", spec.first_workers));
  }
}

void plan_elastic(const cli::Settings& settings, job::RendezvousSpec& spec) {
  if (const auto option = elastic_option(settings)) {
    if (spec.max_nodes == 1)
      option->reject("an elastic job needs hosts; give -H, --hostfile or --host-discovery-script");
    spec.is_elastic = true;
    plan_worker_bounds(settings, spec);
  }
  if (const auto limit = settings.find("reset-limit"); limit && spec.is_elastic) {
    spec.max_regroupings = limit->integer(0, INT_MAX);
  }
}

void plan_cooldown(const cli::Settings& settings, job::RemoteSpec& spec) {
  const auto range = settings.find("blacklist-cooldown-range");
  if (!range) return;
  const std::vector<std::string> ends =
      cli::split(range->value, range->value.find(',') == std::string::npos ? ' ' : ',');
  const auto least = ends.size() == 2 ? cli::parse_duration(ends[0]) : std::nullopt;
  const auto most = least ? cli::parse_duration(ends[1]) : std::nullopt;
  if (!most || *least < 1s || *most < *least) range->reject("expected MIN MAX, in seconds from 1 up, such as 10 300");
  spec.least_cooldown = *least;
  spec.most_cooldown = *most;
}

}  // namespace idistrun::plan
