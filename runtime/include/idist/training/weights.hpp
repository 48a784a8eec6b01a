// Weights from Python and for it. Each process reads and writes by itself, with no communication.
#pragma once

#include <filesystem>
#include <functional>
#include <idist/training/checkpoint_error.hpp>
#include <idist/training/detail/tracked.hpp>
#include <map>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

using Weights = std::map<std::string, at::Tensor>;

struct WeightOptions {
  /// Whether a name that does not match is an error. Otherwise it is left out, and listed in the report.
  bool strict = true;
  /// Takes only the weights whose names begin with this, and takes it off.
  std::string prefix;
  /// Then gives the model's name for each weight, or an empty one to leave it out.
  std::function<std::string(const std::string&)> rename;
};

struct WeightReport {
  std::vector<std::string> loaded;
  /// The model has these, and the file has not.
  std::vector<std::string> missing;
  /// The file has these, and the model has not.
  std::vector<std::string> unexpected;
  /// Both have these, in different shapes.
  std::vector<std::string> mismatched;
};

/// Reads a file of torch.save or safetensors, the index of a sharded one, or a Hugging Face folder. Nested dictionaries
/// give names with dots. It runs no code from the file. The tensors are read from the disk as they are used. One
/// that is sparse, quantized or of an unknown dtype is undefined.
Weights read_weights(const std::filesystem::path& path);

/// Writes a safetensors file, which has its name only once it is whole.
void save_weights(const Weights& weights, const std::filesystem::path& path);

namespace detail {
WeightReport load_weights(const NamedTensors& targets, const Weights& weights, const WeightOptions& options);
WeightReport load_weights(const NamedTensors& targets, const std::filesystem::path& path, const WeightOptions& options);
}  // namespace detail

/// Copies weights into a model, with its dtypes and device. `source` is a path as for read_weights(), or Weights.
/// It is an error if nothing matches. If it throws, the model is unchanged.
template <class Model, class Source>
WeightReport load_weights(const Model& model, const Source& source, const WeightOptions& options = {}) {
  static_assert(detail::HasWeights<Model>, "load_weights takes a module, also of TorchScript, or a holder of one");
  if constexpr (detail::HasWeights<Model>) {
    return detail::load_weights(detail::state_of(detail::module_in(model)), source, options);
  } else {
    return {};
  }
}

template <class Model>
void save_weights(const Model& model, const std::filesystem::path& path) {
  static_assert(detail::HasWeights<Model>, "save_weights takes Weights, a module, also of TorchScript, or a holder");
  if constexpr (detail::HasWeights<Model>) {
    const detail::NamedTensors state = detail::state_of(detail::module_in(model));
    save_weights(Weights(state.begin(), state.end()), path);
  }
}

}  // namespace idist
#pragma GCC visibility pop
