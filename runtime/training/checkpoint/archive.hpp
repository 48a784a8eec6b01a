// What a checkpoint holds, in the format of Python's torch.save.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <idist/training/checkpoint.hpp>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "runtime/training/checkpoint/checkpoint_files.hpp"
#include "runtime/training/parallel/replica.hpp"

namespace idist::detail {

// The one top-level key that is not a tracked object's.
inline constexpr const char* header_key = "idist";

struct SavedState {
  // A module's tensors, or in a commit an optimizer's fields; or a tensor, which may hold the bytes of an optimizer or
  // of a JSON value in CBOR.
  using Entry = std::variant<NamedTensors, at::Tensor>;

  std::int64_t step = 0;
  std::optional<double> score;
  // By rank.
  std::vector<std::vector<at::Tensor>> random_states;
  std::map<std::string, Entry> entries;
};

void write_archive(const SavedState& saved, const ByteSink& sink);
// Throws CheckpointError for a version that this library does not know.
SavedState read_archive(const at::Tensor& bytes);

// LibTorch's own serialisation of an optimizer, as bytes.
at::Tensor save_optimizer(const torch::optim::Optimizer& optimizer);
void load_optimizer(torch::optim::Optimizer& optimizer, const at::Tensor& bytes);

}  // namespace idist::detail
