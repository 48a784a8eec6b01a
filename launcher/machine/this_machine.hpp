// The facts about the real machine that planning needs. It finds accelerators without linking to a vendor's library.
#pragma once

#include "launcher/job/machine.hpp"

namespace idistrun::machine {

// Asking for its GPUs forks, so no thread may exist by then.
job::Machine this_machine();

// That many random bytes, in hexadecimal.
std::string random_digits(std::size_t bytes);

}  // namespace idistrun::machine
