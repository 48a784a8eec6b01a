// What goes into a file, and which rank gives each tensor, decided from what the ranks say they have. No effects.
#pragma once

#include <unordered_map>

#include "runtime/training/checkpoint/saved_state.hpp"
#include "runtime/training/replicas/fingerprint.hpp"

namespace idist::detail {

// What it means if a rank's tensor is not as the first rank's.
enum class Role : std::uint8_t {
  Common,     // A surprise. Each rank's is saved.
  Own,        // Nothing. Each rank's is saved.
  Replica,    // An error.
  Unchecked,  // Nothing. The first rank's is saved.
  Shard,      // The ranks' rows make one tensor.
};

struct Offer {
  SavedState state;  // of placeholders
  std::vector<at::Tensor> dense;
  // For the tensors of each entry.
  std::map<std::string, std::vector<std::pair<Role, Fingerprint>>> notes;
  std::string arithmetic;
};

struct SavePlan {
  struct Part {
    int position;  // of the rank in the group
    at::Tensor offered;
  };

  SavedState file;  // of placeholders
  // For each of those, the offered tensors whose rows it has.
  std::unordered_map<const void*, std::vector<Part>> parts;
  // The objects that differ by surprise, and the tensors that must not, with the first rank on which they do.
  std::map<std::string, int> surprises;
  std::vector<std::string> drifted;
  int drifted_position = 0;
};

// With `spreads`, the ranks take turns at giving what all have, so that each has little to copy.
SavePlan plan_save(const std::vector<Offer>& offers, bool spreads);

}  // namespace idist::detail
