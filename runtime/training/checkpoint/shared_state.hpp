// A SavedState that one rank holds, as all ranks see it. Its values are sent in pieces when they are asked for.
#pragma once

#include <unordered_map>

#include "runtime/training/checkpoint/restore.hpp"

namespace idist::detail {

class SharedState final : public TensorSource {
 public:
  // Collective. `saved` counts on `holder` only, which calls `after_piece` whenever it has sent one.
  SharedState(const SavedState& saved, int holder, Group group, std::function<void()> after_piece = [] {});

  // Its dense tensors are placeholders.
  const SavedState& saved() const { return saved_; }
  void fetch(const std::vector<Copy>& copies) override;

 private:
  int holder_;
  Group group_;
  std::function<void()> after_piece_;
  SavedState saved_;
  std::vector<at::Tensor> placeholders_, held_;
};

}  // namespace idist::detail
