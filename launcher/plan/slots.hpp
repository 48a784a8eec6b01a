// How many workers each listed host gets, by its slots, -np and --nproc-per-node.
#pragma once

#include <vector>

#include "launcher/cli/settings.hpp"
#include "launcher/config/hosts.hpp"

namespace idistrun::plan {

// Refuses options that ask for too many workers, whatever the hosts are. All three throw UsageError.
void check_stated_size(const cli::Settings& settings);

// Drops the hosts that get no workers.
void assign_slots(const cli::Settings& settings, std::vector<config::Host>& hosts);

// In an elastic job every host keeps its slots, and those that are not needed wait as spares.
void assign_elastic_slots(cli::Settings settings, std::vector<config::Host>& hosts);

}  // namespace idistrun::plan
