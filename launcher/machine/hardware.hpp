// Finds the CPUs and accelerators that this process may use, without linking to any vendor's library.
#pragma once

#include <vector>

#include "launcher/job/machine.hpp"

namespace idistrun::machine {

std::vector<job::Cpu> allowed_cpus();

// NVIDIA's, else AMD's, in the order in which a worker will number them.
std::vector<job::Device> visible_gpus(const cli::Environment& environment);
std::vector<job::Device> visible_xpus(const cli::Environment& environment);

}  // namespace idistrun::machine
