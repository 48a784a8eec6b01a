// spawn() runs idistrun on this executable, since a process in which LibTorch has started threads cannot fork safely.
// IDIST_SPAWN tells each worker which of main's calls of spawn is the one that it serves.
#pragma once

#include <string>
#include <vector>

namespace idist::detail {

// True in a worker that is running main again and has not reached its call. Until then it is alone, as its parent was.
bool is_before_its_spawn();

// Runs `idistrun OPTIONS -- THIS_PROGRAM ITS_ARGUMENTS` in the folder that this program started in, with `variables`
// (NAME=VALUE) added. Signals to this process go to the launcher meanwhile, and it ends if this process does.
// Throws SpawnError if the job fails.
void relaunch(const std::vector<std::string>& options, std::vector<std::string> variables);

}  // namespace idist::detail
