#include "runtime/training/checkpoint/optimizer_entry.hpp"

#include <ATen/core/functional.h>
#include <ATen/ops/empty_like.h>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>

#include <idist/training/checkpoint_error.hpp>
#include <idist/training/optimizer.hpp>
#include <idist/values.hpp>

#include "runtime/collectives/lazy_device.hpp"
#include "runtime/training/checkpoint/archive_device.hpp"
#include "runtime/training/checkpoint/optimizer_kinds.hpp"
#include "runtime/training/parallel/shards.hpp"
#include "runtime/training/replicas/state.hpp"

namespace idist::detail {
namespace {

using nlohmann::json;
using torch::optim::Optimizer;

enum HeaderPart : std::uint8_t { Outline, Options, Steps, Parameters };

std::string field_name(std::size_t parameter, std::size_t field) {
  return std::to_string(parameter) + "." + std::to_string(field);
}

json outline(const Optimizer& optimizer) {
  std::vector<std::int64_t> sizes;
  for (const auto& group : optimizer.param_groups()) {
    sizes.push_back(std::ssize(group.params()));
    for (const at::Tensor& parameter : group.params()) sizes.push_back(parameter.numel());
  }
  const OptimizerKind* kind = kind_of(optimizer);
  return {kind ? kind->name : type_name_of(optimizer), sizes};
}

json describe_parameters(const Optimizer& optimizer, const ParameterNames& names) {
  return c10::fmap(parameters_of(optimizer), [&](const at::Tensor& parameter) {
    const auto found = names.find(parameter.unsafeGetTensorImpl());
    return std::pair(found == names.end() ? "" : found->second, parameter.sizes().vec());
  });
}

void check_fits(const Optimizer& optimizer, const json& header, const ParameterNames& names) {
  const json mine = outline(optimizer), &theirs = header.at(Outline);
  // A class of the program's may have been renamed.
  const bool are_archives = kind_of(optimizer) == nullptr && header.at(Options).is_null();
  if (mine[0] != theirs.at(0) && !are_archives) {
    throw CheckpointError(c10::str("it is of another kind of optimizer: ", theirs.at(0).get<std::string>(),
                                   ", and not ", mine[0].get<std::string>()));
  }
  const json parameters = describe_parameters(optimizer, names);
  const json saved = header.size() > Parameters ? header[Parameters] : json::array();
  for (std::size_t index = 0; index < std::min(saved.size(), parameters.size()); ++index) {
    const json &here = parameters[index], &there = saved[index];
    const auto is_named = [](const json& each) { return !each[0].get_ref<const std::string&>().empty(); };
    if (here[1] == there[1] && (here[0] == there[0] || !is_named(here) || !is_named(there))) continue;
    const auto text = [&](const json& each) {
      return (is_named(each) ? "'" + each[0].get<std::string>() + "' " : "") + each[1].dump();
    };
    throw CheckpointError(c10::str("it is of other parameters: number ", index, " was ", text(there), ", and is ",
                                   text(here), " here; give the optimizer the same ones in the same order"));
  }
  if (mine[1] != theirs.at(1)) throw CheckpointError("it is of other parameters, or of other groups of them");
}

// An archive says neither what kind of optimizer wrote it nor for which parameters.
void load_and_check_archive(Optimizer& optimizer, const at::Tensor& bytes) {
  try {
    load_archive(optimizer, bytes);
  } catch (const c10::Error& error) {
    const std::string reason = error.what_without_backtrace();
    throw CheckpointError("it is of another kind of optimizer, or of other parameters" +
                          (reason.find("INTERNAL ASSERT") == std::string::npos ? " (" + reason + ")" : ""));
  }
  const OptimizerKind* kind = kind_of(optimizer);
  for (const at::Tensor& parameter : kind ? parameters_of(optimizer) : std::vector<at::Tensor>()) {
    const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
    if (found == optimizer.state().end()) continue;
    for (const at::Tensor* tensor : kind->tensors_in(*found->second)) {
      if (!tensor->defined() || tensor->sizes() == parameter.sizes()) continue;
      throw CheckpointError("it is of other parameters: one was " + shape_of(*tensor) + ", and is " +
                            shape_of(parameter) + " here");
    }
  }
}

void plan_archive(Optimizer& optimizer, const at::Tensor& bytes, RestorePlan& plan) {
  struct Earlier {
    std::remove_reference_t<decltype(optimizer.state())> state;
    std::vector<std::unique_ptr<torch::optim::OptimizerOptions>> options;
  };
  const auto earlier = std::make_shared<Earlier>();
  const auto apply = [&optimizer, bytes, earlier] {
    for (const auto& group : optimizer.param_groups()) earlier->options.push_back(group.options().clone());
    std::swap(earlier->state, optimizer.state());
    load_and_check_archive(optimizer, bytes);
    shards_of(optimizer);
  };
  const auto undo = [&optimizer, earlier] {
    std::swap(earlier->state, optimizer.state());
    for (std::size_t index = 0; index < earlier->options.size(); ++index) {
      optimizer.param_groups()[index].set_options(std::move(earlier->options[index]));
    }
  };
  plan.attempt_first(apply, undo);
}

void plan_fields(Optimizer& optimizer, const json& header, const NamedTensors& tensors, bool has_all_shards,
                 RestorePlan& plan) {
  struct Field {
    std::string key;
    at::Tensor stored;
    std::optional<std::int64_t> first;
  };
  std::map<std::string, Field> fields;
  for (const auto& [key, stored] : tensors) {
    const auto shard = split_shard_key(key);
    fields[shard ? shard->first : key] = {key, stored, shard ? std::optional(shard->second) : std::nullopt};
  }
  const Shards* shards = shards_of(optimizer);
  const auto rows_of = [shards](const at::Tensor& parameter) {
    return shards ? shards->rows_of(parameter) : std::nullopt;
  };
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  for (const auto& [key, field] : fields) {
    if (!field.first || has_all_shards) continue;
    const auto rows = rows_of(parameters.at(std::stoul(key)));
    if (rows && rows->first == field.first && rows->count == field.stored.size(0)) continue;
    throw CheckpointError("it was sharded over another group than the checkpoint's, and loads only if sharded alike");
  }

  plan.attempt_first([&optimizer, options = header.at(Options)] { set_options(optimizer, options); },
                     [&optimizer, options = options_of(optimizer)] { set_options(optimizer, options); });
  plan.write([&optimizer, steps = header.at(Steps), fields, parameters, rows_of](std::vector<Copy>& copies) {
    const OptimizerKind& kind = *kind_of(optimizer);
    optimizer.state().clear();
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      if (steps[index].is_null()) continue;
      const at::Tensor& parameter = parameters[index];
      const auto rows = rows_of(parameter);
      auto& state = optimizer.state()[parameter.unsafeGetTensorImpl()] = kind.make_state(steps[index]);
      const std::vector<at::Tensor*> targets = kind.tensors_in(*state);
      for (std::size_t number = 0; number < targets.size(); ++number) {
        const auto found = fields.find(field_name(index, number));
        if (found == fields.end()) continue;
        const auto& [key, stored, first] = found->second;
        if (!is_dense(stored)) {
          *targets[number] =
              stored.to(parameter.device(), parameter.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
          continue;
        }
        *targets[number] = at::empty_like(rows ? parameter.narrow(0, rows->first, rows->count) : parameter);
        copies.push_back({.key = key,
                          .stored = stored,
                          .stored_first = first,
                          .target = *targets[number],
                          .target_first = rows ? rows->first : 0});
      }
    }
    shards_of(optimizer);
  });
}

c10::Device device_of(const Optimizer& optimizer) {
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  return parameters.empty() ? c10::kCPU : parameters.front().device();
}

}  // namespace

Shards* shards_of(Optimizer& optimizer) {
  auto* core = dynamic_cast<OptimizerCore*>(&optimizer);
  return core ? core->shards() : nullptr;
}

json options_of(Optimizer& optimizer) {
  json options = json::array();
  for (auto& group : optimizer.param_groups()) options.push_back(kind_of(optimizer)->get_options(group.options()));
  return options;
}

void set_options(Optimizer& optimizer, const json& options) {
  std::size_t index = 0;
  for (auto& group : optimizer.param_groups()) kind_of(optimizer)->set_options(group.options(), options.at(index++));
}

Tracked missed_state_of(Optimizer& optimizer) {
  if (shards_of(optimizer) == nullptr) return {&optimizer};
  return {JsonState{[&optimizer] { return options_of(optimizer); },
                    [&optimizer](const json& options) { set_options(optimizer, options); }}};
}

NamedTensors optimizer_entry(Optimizer& optimizer, const ParameterNames& names,
                             std::unordered_set<const void*>& replicas) {
  json header = json::array({outline(optimizer), nullptr, json::array(), describe_parameters(optimizer, names)});
  const OptimizerKind* kind = kind_of(optimizer);
  if (kind == nullptr) return {{"", encode_json(header)}, {archive_key, save_archive(optimizer)}};

  NamedTensors fields(1);
  header[Options] = options_of(optimizer);
  const Shards* shards = shards_of(optimizer);
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
    json& step = header[Steps].emplace_back();
    if (found == optimizer.state().end()) continue;
    step = kind->step_of(*found->second);
    const auto rows = shards ? shards->rows_of(parameter) : std::nullopt;
    const std::vector<at::Tensor*> tensors = kind->tensors_in(*found->second);
    for (std::size_t field = 0; field < tensors.size(); ++field) {
      if (!tensors[field]->defined()) continue;
      const std::string key = field_name(header[Steps].size() - 1, field);
      fields.emplace_back(rows ? key + "@" + std::to_string(rows->first) : key, *tensors[field]);
      if (!rows && replicas.contains(parameter.unsafeGetTensorImpl()))
        replicas.insert(tensors[field]->unsafeGetTensorImpl());
    }
  }
  fields[0] = {"", encode_json(header)};
  return fields;
}

bool is_archive(const Tracked& object, const std::string& key) {
  const auto* optimizer = std::get_if<Optimizer*>(&object.object);
  return optimizer != nullptr && key == archive_key && kind_of(**optimizer) == nullptr;
}

std::optional<std::pair<std::string, std::int64_t>> split_shard_key(const std::string& key) {
  const std::size_t at = key.find('@');
  if (at == std::string::npos) return std::nullopt;
  return std::pair(key.substr(0, at), std::stoll(key.substr(at + 1)));
}

void plan_optimizer(Optimizer& optimizer, const SavedState::Entry& entry, const ParameterNames& names,
                    bool has_all_shards, RestorePlan& plan) {
  if (const auto* bytes = std::get_if<at::Tensor>(&entry)) return plan_archive(optimizer, *bytes, plan);
  const auto& tensors = std::get<NamedTensors>(entry);
  const json header = decode_json(tensors.at(0).second);
  check_fits(optimizer, header, names);
  if (kind_of(optimizer) == nullptr) return plan_archive(optimizer, tensors.at(1).second, plan);
  plan_fields(optimizer, header, tensors, has_all_shards, plan);
}

at::Tensor save_archive(const Optimizer& optimizer) {
  // Scratch space, which a step makes again. Its unused places are undefined tensors, on which saving fails.
  for (const auto& [_, state] : optimizer.state()) {
    if (auto* lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(state.get())) lbfgs->al().reset();
  }
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  if (is_lazy(device_of(optimizer))) move_tensors(archive, c10::kCPU);
  std::string bytes;
  archive.save_to([&](const void* data, std::size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  return copy_of(bytes.data(), bytes.size(), at::kByte);
}

void load_archive(Optimizer& optimizer, const at::Tensor& bytes) {
  // The archive names the saving rank's GPU.
  const c10::Device device = device_of(optimizer);
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(),
                    is_lazy(device) ? c10::kCPU : device);
  if (is_lazy(device)) move_tensors(archive, device);
  // load() would keep the state of a parameter for which the archive has none.
  optimizer.state().clear();
  auto* core = dynamic_cast<OptimizerCore*>(&optimizer);
  core ? core->load_base(archive) : optimizer.load(archive);
}

}  // namespace idist::detail
