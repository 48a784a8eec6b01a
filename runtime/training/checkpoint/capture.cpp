#include "runtime/training/checkpoint/capture.hpp"

#include <idist/context.hpp>
#include <idist/training/checkpoint_error.hpp>
#include <idist/values.hpp>

#include "runtime/training/data/random.hpp"

namespace idist::detail {
namespace {

SavedState::Entry entry_of(const std::string& name, const Tracked& tracked) {
  const auto& object = tracked.object;
  if (const auto* module = std::get_if<ModuleState>(&object)) return (*module)();
  if (const auto* value = std::get_if<JsonState>(&object)) return encode_json(value->get());
  if (const auto* tensors = std::get_if<std::vector<at::Tensor>*>(&object)) {
    NamedTensors all{{size_key, encode(std::int64_t{std::ssize(**tensors)})}};
    for (std::size_t index = 0; index < (*tensors)->size(); ++index) {
      if ((**tensors)[index].defined()) all.emplace_back(std::to_string(index), (**tensors)[index]);
    }
    return all;
  }
  if (const auto* generator = std::get_if<at::Generator*>(&object); generator && (*generator)->defined()) {
    return state_of_generator(**generator);
  }
  if (const auto* tensor = std::get_if<at::Tensor*>(&object); tensor && (*tensor)->defined()) return **tensor;
  throw CheckpointError("cannot save '" + name + "', which is undefined");
}

void add_names(const std::string& object, const NamedTensors& tensors, ParameterNames& names) {
  for (const auto& [key, tensor] : tensors) names.try_emplace(tensor.unsafeGetTensorImpl(), c10::str(object, ".", key));
}

}  // namespace

ParameterNames parameter_names(const TrackedObjects& objects) {
  ParameterNames names;
  for (const auto& [name, tracked] : objects) {
    if (const auto* module = std::get_if<ModuleState>(&tracked.object)) add_names(name, (*module)(), names);
  }
  return names;
}

SavedState capture(const TrackedObjects& objects, std::unordered_set<const void*>& replicas) {
  mark_step();
  SavedState saved;
  ParameterNames names;
  for (const auto& [name, tracked] : objects) {
    if (std::holds_alternative<torch::optim::Optimizer*>(tracked.object)) continue;
    const SavedState::Entry& entry = saved.entries[name] = entry_of(name, tracked);
    if (std::holds_alternative<ModuleState>(tracked.object)) add_names(name, std::get<NamedTensors>(entry), names);
  }
  for (const auto& [name, tracked] : objects) {
    const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&tracked.object);
    if (optimizer != nullptr) saved.entries[name] = optimizer_entry(**optimizer, names, replicas);
  }
  saved.random_states = {random_states()};
  return saved;
}

}  // namespace idist::detail
