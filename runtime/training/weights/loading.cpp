// Matching weights to a model by their names.
#include <c10/core/GradMode.h>

#include <idist/training/weights.hpp>
#include <unordered_set>

#include "runtime/training/replicas/state.hpp"

namespace idist::detail {
namespace {

Weights under_models_names(const Weights& weights, const WeightOptions& options) {
  Weights renamed;
  for (const auto& [given, tensor] : weights) {
    if (!given.starts_with(options.prefix)) continue;
    std::string name = given.substr(options.prefix.size());
    if (options.rename) name = options.rename(name);
    if (name.empty() || renamed.emplace(name, tensor).second) continue;
    throw CheckpointError(c10::str("rename gives the name '", name, "' to '", given, "' and to another weight"));
  }
  return renamed;
}

// A copy would drop a part of each value.
bool can_hold(const at::Tensor& target, const at::Tensor& source) {
  return source.defined() && target.sizes() == source.sizes() && target.layout() == source.layout() &&
         c10::canCast(source.scalar_type(), target.scalar_type());
}

std::vector<std::string> names_in(const Weights& weights) {
  std::vector<std::string> names;
  for (const auto& [name, _] : weights) names.push_back(name);
  return names;
}

}  // namespace

WeightReport load_weights(const NamedTensors& targets, const Weights& weights, const WeightOptions& options) {
  Weights unused = under_models_names(weights, options);
  WeightReport report;
  std::string first_mismatch;
  // By the target's address, since a tied one has several names, of which a file may have only one.
  std::unordered_map<const void*, std::pair<std::string, at::Tensor>> sources;
  std::unordered_set<const void*> named;
  for (const auto& [name, target] : targets) {
    const auto found = unused.extract(name);
    if (!found) continue;
    const at::Tensor& source = found.mapped();
    named.insert(target.unsafeGetTensorImpl());
    if (can_hold(target, source)) {
      report.loaded.push_back(name);
      const auto& [other, earlier] = sources.try_emplace(target.unsafeGetTensorImpl(), name, source).first->second;
      if (other == name || earlier.to(source.dtype()).equal(source)) continue;
      throw CheckpointError(
          c10::str("'", other, "' and '", name,
                   "' are one tensor in the model, but have different weights; leave one out with `rename`"));
    }
    report.mismatched.push_back(name);
    if (!first_mismatch.empty()) continue;
    first_mismatch = c10::str(" (", source.defined() ? shape_of(source) : "a tensor that cannot be read", " for ",
                              shape_of(target), ")");
  }
  for (const auto& [name, target] : targets) {
    if (!named.contains(target.unsafeGetTensorImpl())) report.missing.push_back(name);
  }
  report.unexpected = names_in(unused);

  std::string problems;
  if (!report.missing.empty()) problems += "\n  missing: " + some_of(report.missing);
  if (!report.unexpected.empty()) problems += "\n  unexpected: " + some_of(report.unexpected);
  if (!report.mismatched.empty()) problems += "\n  mismatched: " + some_of(report.mismatched, 1) + first_mismatch;
  if (report.loaded.empty() && !targets.empty()) {
    throw CheckpointError("none of the weights fits the model, so set `prefix` or `rename`; their names are " +
                          some_of(names_in(weights)) + problems);
  }
  if (options.strict && !problems.empty()) {
    throw CheckpointError(
        "the weights do not fit the model; set `prefix` or `rename`, or load those that do with {.strict = false}" +
        problems);
  }
  const c10::NoGradGuard no_grad;
  for (const auto& [_, target] : targets) {
    if (const auto found = sources.extract(target.unsafeGetTensorImpl())) target.copy_(found.mapped().second);
  }
  return report;
}

WeightReport load_weights(const NamedTensors& targets, const std::filesystem::path& path,
                          const WeightOptions& options) {
  const Weights weights = read_weights(path);
  try {
    return load_weights(targets, weights, options);
  } catch (const CheckpointError& error) {
    throw CheckpointError("cannot load " + path.string() + ": " + error.what());
  }
}

}  // namespace idist::detail
