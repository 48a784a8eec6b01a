#include "launcher/job/tpu.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace idistrun::job {
namespace {

std::string address_list(const TpuSpec& spec, const TpuSlice& slice, const std::vector<int>& node_sizes) {
  std::string list;
  for (std::size_t node = 0; node < std::min(slice.hosts.size(), node_sizes.size()); ++node) {
    for (int local_rank = 0; local_rank < node_sizes[node]; ++local_rank) {
      list += fmt::format("{}{}:{}", list.empty() ? "" : ",", slice.hosts[node], spec.base_port + local_rank);
    }
  }
  return list;
}

}  // namespace

cli::Environment tpu_worker_variables(const TpuSpec& spec, const TpuSlice& slice, const std::vector<int>& node_sizes,
                                      int local_rank, const cli::Environment& inherited) {
  namespace names = tpu_variables;
  cli::Environment variables{{names::topology, spec.topology}};
  if (!cli::variable_setting(inherited, names::addresses)) {
    variables[names::addresses] = address_list(spec, slice, node_sizes);
  }
  if (!cli::variable_setting(inherited, names::session)) variables[names::session] = slice.session;
  if (!spec.devices.empty()) variables[names::visible_devices] = spec.devices.at(local_rank);
  return variables;
}

}  // namespace idistrun::job
