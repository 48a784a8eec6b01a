// The slice that a job's TPUs form.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>

#include "launcher/plan/plan.hpp"

namespace idistrun::plan {
namespace {

namespace names = job::tpu_variables;

constexpr int default_base_port = 8070;  // torch-tpu's own
constexpr int longest_side = 4096;

// From "4x4" or "4,4,1" to three sides, and a fourth where a chip is several devices.
std::vector<int> read_topology(const cli::Setting& setting, const job::TpuModel& model) {
  std::string text = cli::lower_case(setting.value);
  std::ranges::replace(text, 'x', ',');
  std::vector<int> sides;
  for (const std::string& side : cli::split(text, ',')) {
    sides.push_back(cli::parse_integer(side, 1, longest_side).value_or(0));
  }
  if (sides.empty() || sides.size() > 4 || std::ranges::count(sides, 0) > 0) {
    setting.reject("expected the chips along each side of the slice, such as 4x4 or 2,2,4");
  }
  if (sides.size() < 3) sides.resize(3, 1);
  if (sides.size() == 3 && model.devices_per_chip > 1) sides.push_back(model.devices_per_chip);
  return sides;
}

std::string stated_topology(const cli::Setting& setting, const job::TpuModel& model, const job::JobSpec& spec) {
  const std::vector<int> sides = read_topology(setting, model);
  std::int64_t devices = 1;
  for (const int side : sides) devices *= side;
  const job::RendezvousSpec& nodes = spec.rendezvous;
  // With a list of the user's own, the job may span several slices.
  const bool is_one_slice = !cli::variable_setting(spec.environment, names::addresses);
  if (is_one_slice && (nodes.min_nodes != nodes.max_nodes || devices != std::int64_t{nodes.max_nodes} * spec.workers)) {
    const std::string least = nodes.min_nodes == nodes.max_nodes ? "" : fmt::format("{} to ", nodes.min_nodes);
    setting.reject(
        fmt::format("that slice has {} devices, and the job {}{} times {} workers; give --nnodes so that "
                    "each device always has one",
                    devices, least, nodes.max_nodes, spec.workers));
  }
  return fmt::format("{}", fmt::join(sides, ","));
}

// Throws UsageError if it is not known.
std::string find_topology(const PlanInput& input, const cli::Setting& count, const job::TpuModel& model,
                          const job::JobSpec& spec) {
  if (const auto stated = input.variable(names::topology)) return stated_topology(*stated, model, spec);
  if (spec.rendezvous.max_nodes > 1) {
    // Google's Kubernetes sets this one.
    if (const auto whole = input.variable("TPU_TOPOLOGY")) return stated_topology(*whole, model, spec);
    count.reject(
        fmt::format("no node can see the shape of a slice of several; set {}, for example to 4x4", names::topology));
  }
  std::vector<int> counts;
  for (int devices = 1; const std::string_view topology : model.topologies) {
    if (!topology.empty() && devices == spec.workers) return std::string(topology);
    if (!topology.empty()) counts.push_back(devices);
    devices *= 2;
  }
  count.reject(fmt::format("{} devices of a TPU {} form no slice; choose {} of them with {}, or set {}", spec.workers,
                           model.name, fmt::join(counts, " or "), names::visible_devices, names::topology));
}

}  // namespace

void plan_tpu(const PlanInput& input, job::JobSpec& spec) {
  const auto count = input.settings.find("nproc-per-node");
  const bool is_asked_for = count && count->value == "tpu";
  // A single worker may use all chips, as in JAX, or start ranks of its own.
  if (!is_asked_for && spec.workers == 1) return;
  const job::Tpus tpus = input.machine.tpus(input.machine.environment);
  if (!tpus.model || std::ssize(tpus.devices) < spec.workers) return;

  job::TpuSpec tpu{.base_port = default_base_port};
  try {
    tpu.topology = find_topology(input, count.value_or(cli::Setting()), *tpus.model, spec);
  } catch (const cli::UsageError&) {
    if (is_asked_for) throw;
    return;  // These workers may have no use for it, and torch-tpu says what it lacks.
  }
  if (const auto port = input.variable(names::base_port)) tpu.base_port = port->integer(1, 65536 - spec.workers);
  if (input.variable(names::visible_devices) || !spec.visible_devices.empty()) tpu.devices = tpus.devices;
  spec.tpu = std::move(tpu);
}

}  // namespace idistrun::plan
