// The bytes of a C++ rank's parts, as docs/reference/state.md gives them. Each tensor is copied once, and those that
// all ranks have lie in the part that a node's ranks share.
#pragma once

#include <functional>
#include <span>
#include <unordered_set>

#include "runtime/training/checkpoint/saved_state.hpp"

namespace idist::detail {

// A commit that is ready to be copied. It takes this rank's generators as the first of `saved.random_states`.
class Draft {
 public:
  Draft(const SavedState& saved, const std::unordered_set<const void*>& replicas);

  std::size_t own_size() const;
  std::size_t shared_size() const { return shared_.size; }
  void write_own(std::span<char> memory) const;
  // Returns a checksum of all of the shared part, since ranks may differ in a few rows of an embedding.
  std::uint32_t write_share(std::span<char> memory, int local_rank, int local_ranks) const;

 private:
  struct Layout {
    std::vector<std::pair<std::size_t, at::Tensor>> tensors;  // at their offsets
    std::size_t size = 0;
  };

  void add(const std::string& name, at::Tensor tensor, bool is_shared);

  std::string index_;
  Layout own_, shared_;
};

// The tensors point into the parts. Throws CheckpointError if the bytes are not such a part.
SavedState read_parts(std::span<char> own, const std::function<std::span<char>()>& shared);

}  // namespace idist::detail
