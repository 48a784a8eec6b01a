#include "launcher/job/binding.hpp"

#include <algorithm>
#include <map>
#include <tuple>

namespace idistrun::job {
namespace {

using Cpus = std::vector<Cpu>;

// Keeps the order of `cpus`, in which each group is one run.
std::vector<Cpus> grouped(const Cpus& cpus, int Cpu::* field) {
  std::vector<Cpus> groups;
  for (const Cpu& cpu : cpus) {
    if (groups.empty() || groups.back().front().*field != cpu.*field) groups.emplace_back();
    groups.back().push_back(cpu);
  }
  return groups;
}

Cpus having(Cpus cpus, int Cpu::* field, int value) {
  std::erase_if(cpus, [&](const Cpu& cpu) { return cpu.*field != value; });
  return cpus;
}

// Whole cores while there are enough, then single threads, which are shared once those run out too.
Cpus share(const Cpus& cpus, std::size_t index, std::size_t count) {
  auto units = grouped(cpus, &Cpu::core);
  if (units.size() < count) units = grouped(cpus, &Cpu::id);
  const std::size_t first = index * units.size() / count;
  const std::size_t end = std::max((index + 1) * units.size() / count, first + 1);
  Cpus result;
  for (std::size_t unit = first; unit < end; ++unit) {
    result.insert(result.end(), units[unit].begin(), units[unit].end());
  }
  return result;
}

std::vector<int> home_nodes(std::size_t workers, const Cpus& cpus, const std::vector<Device>& devices) {
  const auto nodes = grouped(cpus, &Cpu::numa_node);
  std::vector<int> homes;
  for (std::size_t worker = 0; worker < workers; ++worker) {
    const auto near = worker < devices.size() ? devices[worker].numa_node : std::nullopt;
    const bool allowed = near && std::ranges::count(cpus, *near, &Cpu::numa_node) > 0;
    homes.push_back(allowed ? *near : nodes[worker * nodes.size() / workers].front().numa_node);
  }
  return homes;
}

}  // namespace

std::vector<CpuSet> bind_workers(Binding binding, int workers, const Cpus& cpus, const std::vector<Device>& devices) {
  if (cpus.empty()) return {};
  Cpus sorted = cpus;
  std::ranges::sort(sorted, {}, [](const Cpu& cpu) { return std::tuple(cpu.numa_node, cpu.cache, cpu.core, cpu.id); });
  const auto homes = home_nodes(workers, sorted, devices);

  std::vector<CpuSet> sets;
  std::map<int, std::size_t> placed;
  for (const int home : homes) {
    const std::size_t neighbour = placed[home]++;
    Cpus chosen = having(sorted, &Cpu::numa_node, home);
    if (binding == Binding::core) chosen = share(sorted, sets.size(), homes.size());
    if (binding == Binding::socket) chosen = having(sorted, &Cpu::socket, chosen.front().socket);
    if (binding == Binding::exclusive) chosen = share(chosen, neighbour, std::ranges::count(homes, home));
    if (binding == Binding::core_complex) {
      const auto caches = grouped(chosen, &Cpu::cache);
      chosen = caches[neighbour % caches.size()];
    }
    CpuSet& set = sets.emplace_back();
    std::ranges::transform(chosen, std::back_inserter(set), &Cpu::id);
    std::ranges::sort(set);
  }
  return sets;
}

}  // namespace idistrun::job
