// Finds the source lines of native code, by running addr2line on the files that have debug information.
// That can take long, so it goes on after the caller has stopped waiting, and the next caller gets the result.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "launcher/diagnosis/stacks.hpp"

namespace idistrun::inspect {

// By offset. Each has its function last, after those that were inlined there.
using SourceLines = std::map<std::uint64_t, std::vector<diagnosis::SourceLine>>;

// Both are by the path of an ELF file. The result has what is known by `deadline`. Not for the event loop's thread.
std::map<std::string, SourceLines> find_source_lines(const std::map<std::string, std::set<std::uint64_t>>& offsets,
                                                     std::chrono::steady_clock::time_point deadline);

}  // namespace idistrun::inspect
