// Says where a rank is, for a report.
#pragma once

#include <string>
#include <vector>

#include "launcher/diagnosis/rank_state.hpp"

namespace idistrun::diagnosis {

// Such as "rank 2 is in load_batch (data.py:88)". More lines follow if it waits for a DataLoader's worker.
std::vector<std::string> whereabouts(const RankState& state);

// A barrier in `finally` can keep an exception from ever being printed.
void add_handling(const RankState& state, std::vector<std::string>& lines);

}  // namespace idistrun::diagnosis
