// An optimizer as named tensors. The first has an empty key, and holds JSON: the kind with the parameters' sizes, each
// group's options, each parameter's step or null if it has no state, and each parameter's name and shape. For an
// OptimizerKind, the others are "PARAMETER.FIELD", or "PARAMETER.FIELD@ROW" for a shard that starts at that row. For
// any other optimizer, there is one with LibTorch's archive.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "runtime/training/checkpoint/restore.hpp"

namespace idist::detail {

inline constexpr const char* archive_key = "archive";

// By the address of their TensorImpl.
using ParameterNames = std::unordered_map<const void*, std::string>;

// What it keeps whole for a parameter that is among `replicas` is added to those.
NamedTensors optimizer_entry(torch::optim::Optimizer& optimizer, const ParameterNames& names,
                             std::unordered_set<const void*>& replicas);

// Whether that tensor of the object's entry is LibTorch's archive, whose bytes differ even where the states do not.
bool is_archive(const Tracked& object, const std::string& key);
// For a shard's key: the key of the whole, and the row.
std::optional<std::pair<std::string, std::int64_t>> split_shard_key(const std::string& key);

// `entry` may also be a bare archive, as version 1 has. Its JSON and archive must have been fetched.
void plan_optimizer(torch::optim::Optimizer& optimizer, const SavedState::Entry& entry, const ParameterNames& names,
                    bool has_all_shards, RestorePlan& plan);

// For an OptimizerKind: those of each group.
nlohmann::json options_of(torch::optim::Optimizer& optimizer);
void set_options(torch::optim::Optimizer& optimizer, const nlohmann::json& options);
// An idle rank takes part in the steps of a sharded optimizer, and so misses only its options.
Tracked missed_state_of(torch::optim::Optimizer& optimizer);

at::Tensor save_archive(const torch::optim::Optimizer& optimizer);
void load_archive(torch::optim::Optimizer& optimizer, const at::Tensor& bytes);

class Shards;
// Null unless it is sharded.
Shards* shards_of(torch::optim::Optimizer& optimizer);

}  // namespace idist::detail
