// The state of tracked objects, apart from the objects.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <idist/training/detail/tracked.hpp>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace idist::detail {

struct SavedState {
  // The tensors of a module, a vector or an optimizer; or one tensor, which may hold a JSON value in CBOR.
  using Entry = std::variant<NamedTensors, at::Tensor>;
  using Entries = std::map<std::string, Entry>;

  std::int64_t step = 0;
  std::optional<double> score;
  // By rank.
  std::vector<std::vector<at::Tensor>> random_states;
  // The first rank's.
  Entries entries;
  // By rank, those that are not as the first rank's. It may be shorter than the number of ranks.
  std::vector<Entries> own_entries;
};

// A single tensor has an empty key.
inline NamedTensors tensors_of(const SavedState::Entry& entry) {
  const auto* single = std::get_if<at::Tensor>(&entry);
  return single ? NamedTensors{{"", *single}} : std::get<NamedTensors>(entry);
}

// The others are few and small, and travel as pickles.
inline bool is_dense(const at::Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_quantized(); }

// Has a shape, a dtype and an identity, but no values to read.
at::Tensor placeholder(c10::IntArrayRef sizes, at::ScalarType dtype);

// All of a state but the values of its dense tensors, which are numbered in the order of `dense`.
nlohmann::json outline_of(const SavedState& saved, std::vector<at::Tensor>& dense);
// Its dense tensors are placeholders.
SavedState from_outline(const nlohmann::json& outline, std::vector<at::Tensor>& dense);

}  // namespace idist::detail
