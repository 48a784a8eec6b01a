// Commits in the folder of --state-dir. Each node writes the parts that it has, so the nodes need not share it.
//
//     FOLDER/commit-EPOCH-NUMBER-NAMEHASH/about.json  shared.CRC  rank-0.CRC ...
#pragma once

#include <string>
#include <vector>

#include "launcher/state/commit.hpp"

namespace idistrun::state {

// Opens none of the parts. Both throw std::runtime_error.
std::vector<Commit> read_folder(const std::string& folder);
// Each file is whole and on disk before it gets its name. Its forerunners go once this one is there in full.
void write_to_folder(const std::string& folder, const Commit& commit);

}  // namespace idistrun::state
