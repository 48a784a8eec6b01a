// Names the code at an address of another process, from the ELF files that it has mapped.
// This reads files that may be on a stalled server, so it is not for the event loop's thread.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <vector>

#include "launcher/diagnosis/rank_state.hpp"

namespace idistrun::inspect {

struct NativeStack {
  int local_rank;
  pid_t pid;
  std::vector<std::uint64_t> addresses;  // all but the first are return addresses
};

using NamedStacks = std::map<int, std::vector<diagnosis::StackFrame>>;  // by local rank

// A frame in a stripped file has no function, and only one in a file with debug information has a line.
NamedStacks name_stacks(const std::vector<NativeStack>& stacks);

}  // namespace idistrun::inspect
