#include "runtime/training/checkpoint/shared_state.hpp"

#include <ATen/core/functional.h>
#include <ATen/ops/empty.h>

#include <idist/values.hpp>

#include "runtime/training/parallel/fusion.hpp"

namespace idist::detail {

SharedState::SharedState(const SavedState& saved, int holder, Group group, std::function<void()> after_piece)
    : holder_(holder), group_(std::move(group)), after_piece_(std::move(after_piece)) {
  saved_ = from_outline(broadcast(outline_of(saved, held_), holder_, group_), placeholders_);
}

void SharedState::fetch(const std::vector<Copy>& copies) {
  constexpr std::int64_t piece_bytes = 4 << 20;
  std::unordered_map<const void*, std::vector<const Copy*>> copies_of;
  for (const Copy& copy : copies) copies_of[copy.stored.unsafeGetTensorImpl()].push_back(&copy);
  const auto is_wanted = [&](const at::Tensor& each) -> std::uint8_t {
    return copies_of.contains(each.unsafeGetTensorImpl());
  };
  const std::vector<std::uint8_t> wanted = highest_of(c10::fmap(placeholders_, is_wanted), group_);

  const bool is_holder = group_.ranks()[group_.rank()] == holder_;
  for (std::size_t number = 0; number < wanted.size(); ++number) {
    const at::Tensor& stored = placeholders_[number];
    if (wanted[number] == 0 || stored.numel() == 0) continue;
    const std::int64_t rows = stored.dim() == 0 ? 1 : stored.size(0);
    const std::int64_t step =
        std::max<std::int64_t>(1, piece_bytes / (static_cast<std::int64_t>(stored.nbytes()) / rows));
    for (std::int64_t first = 0; first < rows; first += step) {
      const auto piece_of = [&](const at::Tensor& whole) {
        return whole.dim() == 0 ? whole : whole.slice(0, first, first + step);
      };
      const at::Tensor piece =
          is_holder ? piece_of(held_[number].detach()).cpu() : at::empty(piece_of(stored).sizes(), stored.dtype());
      broadcast(piece, holder_, group_);
      for (const Copy* copy : copies_of[stored.unsafeGetTensorImpl()]) {
        copy_rows(copy->target, copy->target_first, piece, copy->stored_first.value_or(0) + first);
      }
      if (is_holder) after_piece_();
    }
  }
}

}  // namespace idist::detail
