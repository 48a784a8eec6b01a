// torchrun reads its options with Python's argparse, and horovodrun adds single-dash names such as -np. This rewrites
// their spellings into the one that CLI11 reads the same way, and finds where the options end.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace idistrun::cli {

// Takes the options off the front of `words`. Each comes back as --name, --no-name or --name=value, with its full name;
// one whose value is empty is dropped. Throws UsageError.
std::vector<std::string> take_options(std::span<const std::string>& words);

}  // namespace idistrun::cli
