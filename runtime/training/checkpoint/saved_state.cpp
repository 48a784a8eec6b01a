#include "runtime/training/checkpoint/saved_state.hpp"

#include <ATen/core/functional.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <idist/values.hpp>
#include <unordered_map>

namespace idist::detail {

using nlohmann::json;

at::Tensor placeholder(c10::IntArrayRef sizes, at::ScalarType dtype) {
  alignas(64) static char nowhere;
  return at::from_blob(&nowhere, sizes, dtype);
}

json outline_of(const SavedState& saved, std::vector<at::Tensor>& dense) {
  json shapes = json::array();
  std::unordered_map<const void*, std::size_t> numbers;
  const auto of_tensor = [&](const at::Tensor& tensor) -> json {
    if (!is_dense(tensor)) {
      const std::vector<char> bytes = torch::jit::pickle_save(tensor.detach().cpu());
      return json::binary({bytes.begin(), bytes.end()});
    }
    const auto [found, is_new] = numbers.try_emplace(tensor.unsafeGetTensorImpl(), dense.size());
    if (is_new) {
      dense.push_back(tensor);
      shapes.push_back(std::pair(tensor.sizes().vec(), tensor.scalar_type()));
    }
    return found->second;
  };
  const auto of_entries = [&](const SavedState::Entries& entries) {
    json all = json::object();
    for (const auto& [name, entry] : entries) {
      json tensors = json::array();
      for (const auto& [key, tensor] : tensors_of(entry)) tensors.push_back(json::array({key, of_tensor(tensor)}));
      all[name] = std::holds_alternative<at::Tensor>(entry) ? tensors[0][1] : tensors;
    }
    return all;
  };
  const auto of_generator = [](const at::Tensor& state) {
    const auto* bytes = state.const_data_ptr<std::uint8_t>();
    return json::binary({bytes, bytes + state.numel()});
  };
  json outline{{"step", saved.step}, {"entries", of_entries(saved.entries)}};
  outline["own_entries"] = c10::fmap(saved.own_entries, of_entries);
  outline["random_states"] =
      c10::fmap(saved.random_states, [&](const auto& states) { return c10::fmap(states, of_generator); });
  outline["shapes"] = std::move(shapes);
  return outline;
}

SavedState from_outline(const json& outline, std::vector<at::Tensor>& dense) {
  for (const json& shape : outline["shapes"])
    dense.push_back(placeholder(shape[0].get<std::vector<std::int64_t>>(), shape[1]));
  const auto to_tensor = [&](const json& value) {
    if (value.is_number()) return dense[value.get<std::size_t>()];
    return torch::jit::pickle_load({value.get_binary().begin(), value.get_binary().end()}).toTensor();
  };
  const auto to_entries = [&](const json& all) {
    SavedState::Entries entries;
    for (const auto& [name, value] : all.items()) {
      if (!value.is_array()) {
        entries[name] = to_tensor(value);
        continue;
      }
      auto& tensors = entries[name].emplace<NamedTensors>();
      for (const json& each : value) tensors.emplace_back(each[0], to_tensor(each[1]));
    }
    return entries;
  };
  SavedState saved{.step = outline["step"], .entries = to_entries(outline["entries"])};
  for (const json& entries : outline["own_entries"]) saved.own_entries.push_back(to_entries(entries));
  for (const json& states : outline["random_states"]) {
    auto& of_rank = saved.random_states.emplace_back();
    for (const json& state : states)
      of_rank.push_back(copy_of(state.get_binary().data(), state.get_binary().size(), at::kByte));
  }
  return saved;
}

}  // namespace idist::detail
