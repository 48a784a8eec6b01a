// An optimizer's state as tensors that stay where they are. LibTorch's own serialisation copies each twice and builds
// a ZIP archive, which takes longer than a small model's step.
#pragma once

#include <optional>
#include <unordered_set>

#include "runtime/training/parallel/replica.hpp"

namespace torch::optim {
class Optimizer;
}

namespace idist::detail {

// Nothing unless it is SGD, Adam, AdamW, Adagrad or RMSprop, with their own kinds of state. What it keeps for a
// parameter that is among `replicas` is added to those.
std::optional<NamedTensors> fields_of(torch::optim::Optimizer& optimizer, std::unordered_set<const void*>& replicas);

// Copies the tensors. Throws CheckpointError, before it changes anything, if they are of another optimizer.
void load_fields(torch::optim::Optimizer& optimizer, const NamedTensors& fields);

}  // namespace idist::detail
