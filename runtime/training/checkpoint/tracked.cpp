#include "runtime/training/checkpoint/tracked.hpp"

#include <c10/core/GradMode.h>
#include <c10/util/overloaded.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <idist/values.hpp>
#include <utility>

#include "runtime/training/data/random.hpp"

namespace idist::detail {
namespace {

using torch::optim::LRScheduler;

// LibTorch's schedulers keep their one piece of state protected.
struct SchedulerAccess : LRScheduler {
  static unsigned& steps(LRScheduler& scheduler) { return scheduler.*&SchedulerAccess::step_count_; }
};

// CBOR keeps NaN, infinities and text of any bytes, which JSON's own syntax does not.
at::Tensor to_bytes(const nlohmann::json& value) {
  const std::vector<std::uint8_t> bytes = nlohmann::json::to_cbor(value);
  return copy_of(bytes.data(), bytes.size(), at::kByte);
}

nlohmann::json from_bytes(const at::Tensor& bytes) {
  const auto* first = bytes.const_data_ptr<std::uint8_t>();
  return nlohmann::json::from_cbor(first, first + bytes.numel());
}

using Copies = std::vector<std::pair<at::Tensor, at::Tensor>>;

void plan_copy(const std::string& what, const at::Tensor& target, const at::Tensor& saved, Copies& copies) {
  if (target.sizes() != saved.sizes()) {
    throw CheckpointError(what + " is " + shape_of(saved) + " in the file, but " + shape_of(target) + " here");
  }
  copies.emplace_back(target, saved);
}

void plan_copies(const std::string& object, const NamedTensors& targets, const NamedTensors& saved, Copies& copies) {
  std::map<std::string, at::Tensor> unused(saved.begin(), saved.end());
  for (const auto& [name, target] : targets) {
    const auto found = unused.extract(name);
    const std::string what = c10::str("'", name, "' of '", object, "'");
    if (!found) throw CheckpointError("the file lacks " + what);
    plan_copy(what, target, found.mapped(), copies);
  }
  if (!unused.empty()) {
    throw CheckpointError("the file has '" + unused.begin()->first + "' in '" + object + "', which has none here");
  }
}

}  // namespace

Snapshot capture(const TrackedObjects& objects, const Group& group) {
  const bool writes = group.rank() == 0;
  Snapshot snapshot;
  for (const auto& [name, object] : objects) {
    snapshot.entries[name] = std::visit(
        c10::overloaded(
            [](torch::nn::Module* module) -> Snapshot::Entry { return state_of(*module); },
            [&](torch::optim::Optimizer* optimizer) -> Snapshot::Entry {
              return writes ? save_optimizer(*optimizer) : at::Tensor();
            },
            [](LRScheduler* scheduler) -> Snapshot::Entry { return to_bytes(SchedulerAccess::steps(*scheduler)); },
            [&](at::Tensor* tensor) -> Snapshot::Entry {
              if (!tensor->defined())
                throw CheckpointError("cannot save the tensor '" + name + "', which is undefined");
              return *tensor;
            },
            [](const JsonState& state) -> Snapshot::Entry { return to_bytes(state.get()); }),
        object);
  }

  std::vector<std::string> mine;
  for (const at::Tensor& state : random_states()) mine.push_back(decode<std::string>(state));
  for (const std::string& theirs : gather(decode<std::string>(to_bytes(mine)), group.ranks().front(), group)) {
    auto& states = snapshot.random_states.emplace_back();
    for (const auto& state : from_bytes(encode(theirs))) states.push_back(encode(state.get<std::string>()));
  }
  return snapshot;
}

void restore(const TrackedObjects& objects, const Snapshot& snapshot) {
  Copies copies;
  for (const auto& [name, object] : objects) {
    const auto entry = snapshot.entries.find(name);
    if (entry == snapshot.entries.end()) throw CheckpointError("the file has no '" + name + "'");
    const auto* module = std::get_if<torch::nn::Module*>(&object);
    const auto* tensors = std::get_if<NamedTensors>(&entry->second);
    if ((module == nullptr) != (tensors == nullptr))
      throw CheckpointError("'" + name + "' is of another kind in the file");
    if (module != nullptr) plan_copies(name, state_of(**module), *tensors, copies);
    if (const auto* tensor = std::get_if<at::Tensor*>(&object); tensor != nullptr && (*tensor)->defined()) {
      plan_copy("'" + name + "'", **tensor, std::get<at::Tensor>(entry->second), copies);
    }
  }

  const auto for_each = [&]<class Kind>(std::type_identity<Kind>, const auto& load) {
    for (const auto& [name, object] : objects) {
      if (!std::holds_alternative<Kind>(object)) continue;
      try {
        load(std::get<Kind>(object), std::get<at::Tensor>(snapshot.entries.at(name)));
      } catch (const c10::Error& error) {
        throw CheckpointError("'" + name + "' does not fit: " + error.what_without_backtrace());
      } catch (const nlohmann::json::exception& error) {
        throw CheckpointError("'" + name + "' does not fit: " + error.what());
      }
    }
  };
  // Optimizers go first, so that the rates which schedules set are the ones that stay.
  for_each(std::type_identity<torch::optim::Optimizer*>(),
           [](auto* optimizer, const at::Tensor& bytes) { load_optimizer(*optimizer, bytes); });
  for_each(std::type_identity<LRScheduler*>(), [](auto* scheduler, const at::Tensor& bytes) {
    from_bytes(bytes).get_to(SchedulerAccess::steps(*scheduler));
  });
  for_each(std::type_identity<JsonState>(),
           [](const JsonState& state, const at::Tensor& bytes) { state.set(from_bytes(bytes)); });
  for_each(std::type_identity<at::Tensor*>(), [](at::Tensor* tensor, const at::Tensor& saved) {
    if (!tensor->defined()) *tensor = saved;
  });
  const c10::NoGradGuard no_grad;
  for (const auto& [target, saved] : copies) target.copy_(saved);
}

}  // namespace idist::detail
