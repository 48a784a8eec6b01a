// Options and variables whose meaning is torchrun's alone.
#include <fmt/format.h>

#include <climits>

#include "launcher/plan/plan.hpp"

namespace idistrun::plan {
namespace {

void plan_visible_devices(const PlanInput& input, job::JobSpec& spec) {
  if (!input.settings.is_on("virtual-local-rank")) return;
  const cli::Environment& environment = input.machine.environment;
  // On ROCm, HIP's variable overrules CUDA's.
  spec.masks_hip = cli::variable_setting(environment, "HIP_VISIBLE_DEVICES").has_value();
  const auto inherited = environment.find(spec.masks_hip ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES");
  if (inherited == environment.end()) {
    for (int rank = 0; rank < spec.workers; ++rank) spec.visible_devices.push_back(std::to_string(rank));
    return;
  }
  spec.visible_devices = cli::split(inherited->second, ',');
  if (std::ssize(spec.visible_devices) < spec.workers) {
    cli::Setting{inherited->second, inherited->first}.reject(
        fmt::format("--virtual-local-rank needs a device for each of {} workers", spec.workers));
  }
}

void plan_watchdog(const job::Machine& machine, job::JobSpec& spec) {
  const auto variable = cli::variables_of(machine.environment);
  if (variable("TORCHELASTIC_ENABLE_FILE_TIMER") == "1") {
    const char* name = "TORCHELASTIC_TIMER_FILE";
    const std::string folder = variable("TMPDIR").value_or("/tmp");
    const std::string path = variable(name).value_or(folder + "/watchdog_timer_" + machine.fresh_id);
    spec.watchdog.timer_file = cli::Setting{path, name};
    spec.environment[name] = path;
  }
  // torchrun takes any other value to mean no limit.
  const auto limit = cli::parse_duration(variable("TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT").value_or(""));
  if (limit > cli::Duration::zero()) spec.watchdog.kernel_wait_limit = limit;
}

// Python's float() also reads "inf", and a node here waits for the job's verdict however long that takes.
void check_exit_barrier(const cli::Settings& settings) {
  const auto timeout = settings.find("exit-barrier-timeout");
  if (!timeout) return;
  const std::string word = cli::lower_case(cli::trimmed(timeout->value));
  if (word != "inf" && word != "+inf" && word != "infinity") timeout->duration();
}

}  // namespace

bool meets_on_free_port(const cli::Settings& settings) {
  const auto endpoint = settings.find("rdzv-endpoint");
  return settings.is_on("standalone") || (endpoint && cli::trimmed(endpoint->value).ends_with(":0"));
}

void drop_what_torchrun_ignores(cli::Settings& settings) {
  if (const auto count = settings.find("nnodes");
      count && meets_on_free_port(settings) && node_bounds(*count).first == 1) {
    settings.add("nnodes", {"1", count->origin});
  }
  if (!settings.is_on("standalone")) return;
  for (const char* name : {"rdzv-backend", "rdzv-endpoint", "master-addr", "master-port", "node-rank"}) {
    settings.remove(name);
  }
}

void plan_torchrun(const PlanInput& input, job::JobSpec& spec) {
  const cli::Settings& settings = input.settings;
  plan_visible_devices(input, spec);
  plan_watchdog(input.machine, spec);

  const auto level = input.variable("LOGLEVEL");
  if (level && (level->value == "INFO" || level->value == "DEBUG") && !settings.is_on("quiet")) {
    spec.output.verbosity = job::OutputSpec::Verbosity::verbose;
  }

  const auto rank = settings.find("node-rank");
  if (rank && spec.rendezvous.max_nodes == 1 && rank->integer(INT_MIN, INT_MAX) != 0) {
    spec.notices.push_back(rank->origin + " has no effect in a job of one node; for several, give --nnodes");
  }
  check_exit_barrier(settings);
  if (const auto interval = settings.find("monitor-interval")) interval->duration();
  settings.choice("start-method");
}

}  // namespace idistrun::plan
