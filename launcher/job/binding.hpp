// Shares this process's CPUs among workers. Only CPUs of the inherited mask are ever given out.
#pragma once

#include <vector>

#include "launcher/job/machine.hpp"

namespace idistrun::job {

using CpuSet = std::vector<int>;

enum class Binding {
  core,          // an even share of all cores
  numa_node,     // all of the worker's NUMA node
  socket,        // all of that node's socket
  exclusive,     // an even share of that node's cores
  core_complex,  // the CPUs of that node that share one last-level cache
};

// Worker i's NUMA node is that of device i, where it is known and has allowed CPUs; else workers spread over the nodes.
std::vector<CpuSet> bind_workers(Binding binding, int workers, const std::vector<Cpu>& cpus,
                                 const std::vector<Device>& devices);

}  // namespace idistrun::job
