#include "runtime/training/checkpoint/tracked.hpp"

#include <c10/core/GradMode.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <deque>
#include <idist/values.hpp>
#include <utility>

#include "runtime/training/checkpoint/optimizer_fields.hpp"
#include "runtime/training/data/random.hpp"

namespace idist::detail {
namespace {

using torch::optim::LRScheduler;

// LibTorch's schedulers keep their one piece of state protected.
struct SchedulerAccess : LRScheduler {
  static unsigned& steps(LRScheduler& scheduler) { return scheduler.*&SchedulerAccess::step_count_; }
};

using Copies = std::vector<std::pair<at::Tensor, at::Tensor>>;

void plan_copy(const std::string& what, const at::Tensor& target, const at::Tensor& saved, Copies& copies) {
  if (target.layout() != saved.layout()) {
    throw CheckpointError(c10::str(what, " is ", saved.layout(), " in the file, but ", target.layout(), " here"));
  }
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

SavedState::Entry entry_of(const std::string& name, const Tracked& object) {
  if (const auto* module = std::get_if<torch::nn::Module*>(&object)) return state_of(**module);
  if (const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object)) return save_optimizer(**optimizer);
  if (const auto* steps = std::get_if<LRScheduler*>(&object)) return encode_json(SchedulerAccess::steps(**steps));
  if (const auto* state = std::get_if<JsonState>(&object)) return encode_json(state->get());
  const at::Tensor& tensor = *std::get<at::Tensor*>(object);
  if (!tensor.defined()) throw CheckpointError("cannot save the tensor '" + name + "', which is undefined");
  return tensor;
}

// For the kinds of object that are stored as bytes. Whether those fit shows only while they are loaded.
void load_bytes(const std::string& name, const Tracked& object, const SavedState::Entry& entry) try {
  if (const auto* fields = std::get_if<NamedTensors>(&entry))
    return load_fields(*std::get<torch::optim::Optimizer*>(object), *fields);
  const auto& bytes = std::get<at::Tensor>(entry);
  if (const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object)) load_optimizer(**optimizer, bytes);
  if (const auto* steps = std::get_if<LRScheduler*>(&object))
    decode_json(bytes).get_to(SchedulerAccess::steps(**steps));
  if (const auto* state = std::get_if<JsonState>(&object)) state->set(decode_json(bytes));
} catch (const CheckpointError& error) {
  throw CheckpointError("'" + name + "' does not fit: " + error.what());
} catch (const c10::Error& error) {
  throw CheckpointError("'" + name + "' does not fit: " + error.what_without_backtrace());
} catch (const nlohmann::json::exception& error) {
  throw CheckpointError("'" + name + "' does not fit: " + error.what());
}

}  // namespace

SavedState capture(const TrackedObjects& objects, const Group& group) {
  SavedState saved;
  for (const auto& [name, object] : objects) {
    if (group.rank() == 0 || !std::holds_alternative<torch::optim::Optimizer*>(object)) {
      saved.entries[name] = entry_of(name, object);
    }
  }

  const std::vector<std::string> mine = decode_each<std::string>(random_states());
  for (const std::vector<std::string>& theirs : gather(mine, group.ranks().front(), group)) {
    saved.random_states.push_back(encode_each(theirs));
  }
  return saved;
}

SavedState capture_own(const TrackedObjects& objects, std::unordered_set<const void*>& replicas) {
  SavedState saved{.random_states = {random_states()}};
  for (const auto& [name, object] : objects) {
    const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object);
    auto fields = optimizer ? fields_of(**optimizer, replicas) : std::nullopt;
    saved.entries[name] = fields ? SavedState::Entry(std::move(*fields)) : entry_of(name, object);
  }
  return saved;
}

void restore(const TrackedObjects& objects, const SavedState& saved, const std::vector<at::Tensor>& generators) {
  Copies copies;
  std::deque<std::string> stored_as_bytes;
  for (const auto& [name, object] : objects) {
    const auto entry = saved.entries.find(name);
    if (entry == saved.entries.end()) throw CheckpointError("the file has no '" + name + "'");
    const auto* module = std::get_if<torch::nn::Module*>(&object);
    const auto* tensors = std::get_if<NamedTensors>(&entry->second);
    const bool is_optimizer = std::holds_alternative<torch::optim::Optimizer*>(object);
    const bool has_fields = tensors != nullptr && !tensors->empty() && tensors->front().first.empty();
    if (has_fields ? !is_optimizer : (module == nullptr) != (tensors == nullptr))
      throw CheckpointError("'" + name + "' is of another kind in the file");
    if (module != nullptr) {
      plan_copies(name, state_of(**module), *tensors, copies);
    } else if (const auto* tensor = std::get_if<at::Tensor*>(&object)) {
      if ((*tensor)->defined()) plan_copy("'" + name + "'", **tensor, std::get<at::Tensor>(entry->second), copies);
    } else if (is_optimizer) {
      stored_as_bytes.push_front(name);  // so that the rates which schedules set are the ones that stay
    } else {
      stored_as_bytes.push_back(name);
    }
  }

  // What can still fail goes first, and is undone if it does.
  const std::vector<at::Tensor> earlier_generators = random_states();
  std::deque<std::pair<std::string, SavedState::Entry>> undo;
  try {
    for (const std::string& name : stored_as_bytes) {
      undo.emplace_front(name, entry_of(name, objects.at(name)));
      load_bytes(name, objects.at(name), saved.entries.at(name));
    }
    set_random_states(generators);
  } catch (...) {
    for (const auto& [name, earlier] : undo) load_bytes(name, objects.at(name), earlier);
    set_random_states(earlier_generators);
    throw;
  }
  for (const auto& [name, object] : objects) {
    const auto* tensor = std::get_if<at::Tensor*>(&object);
    if (tensor != nullptr && !(*tensor)->defined()) **tensor = std::get<at::Tensor>(saved.entries.at(name)).clone();
  }
  const c10::NoGradGuard no_grad;
  for (const auto& [target, source] : copies) target.copy_(source);
}

}  // namespace idist::detail
