// How many workers each listed host gets, by its slots, -np and --nproc-per-node.
#pragma once

#include <vector>

#include "launcher/job/hosts.hpp"
#include "launcher/job/settings.hpp"

namespace idistrun::job {

// Refuses options that ask for too many workers, whatever the hosts are. All three throw UsageError.
void check_stated_size(const Settings& settings);

// Drops the hosts that get no workers.
void share_out(const Settings& settings, std::vector<Host>& hosts);

// In an elastic job every host keeps its slots, and those that are not needed wait as spares.
void share_out_elastic(Settings settings, std::vector<Host>& hosts);

}  // namespace idistrun::job
