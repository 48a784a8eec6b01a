// How many workers each listed host gets, by its slots, -np and --nproc-per-node.
#pragma once

#include <vector>

#include "launcher/job/hosts.hpp"
#include "launcher/job/settings.hpp"

namespace idistrun::job {

// Both throw UsageError. This one drops the hosts that get no workers.
void share_out(const Settings& settings, std::vector<Host>& hosts);

// In an elastic job every host keeps its slots, and those that are not needed wait as spares.
void share_out_elastic(Settings settings, std::vector<Host>& hosts);

}  // namespace idistrun::job
