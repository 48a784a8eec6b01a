#include "runtime/training/checkpoint/restore.hpp"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/training/checkpoint_error.hpp>
#include <idist/values.hpp>

#include "runtime/training/checkpoint/capture.hpp"
#include "runtime/training/data/random.hpp"
#include "runtime/training/replicas/fingerprint.hpp"
#include "runtime/training/replicas/state.hpp"

namespace idist::detail {
namespace {

// Runs `step`, and throws on all ranks if it has thrown on any. `object` names what it is busy with.
void on_all_or_none(const Group& group, const std::string& object, const std::function<void()>& step) {
  std::exception_ptr own;
  std::string problem;
  try {
    step();
  } catch (const CommunicationError&) {
    throw;
  } catch (const std::exception& error) {
    const auto* torchs = dynamic_cast<const c10::Error*>(&error);
    problem = (object.empty() ? "" : "'" + object + "' does not fit: ") +
              (torchs ? torchs->what_without_backtrace() : error.what());
    // The program may want to catch what its own load_state() throws.
    const bool is_programs =
        !torchs && !dynamic_cast<const Error*>(&error) && !dynamic_cast<const nlohmann::json::exception*>(&error);
    if (is_programs) own = std::current_exception();
  }
  const auto found = first_finding(problem, group);
  if (own) std::rethrow_exception(own);
  if (!found) return;
  throw CheckpointError(
      found->first == group.ranks().front() ? found->second : c10::str("on rank ", found->first, ", ", found->second));
}

bool fits(const at::Tensor& target, const at::Tensor& stored) {
  return target.defined() && target.layout() == stored.layout() && target.sizes() == stored.sizes();
}

void plan_copy(const std::string& what, const at::Tensor& target, const at::Tensor& stored, RestorePlan& plan) {
  if (target.layout() != stored.layout()) {
    throw CheckpointError(c10::str(what, " is ", stored.layout(), " in the file, but ", target.layout(), " here"));
  }
  if (!fits(target, stored))
    throw CheckpointError(what + " is " + shape_of(stored) + " in the file, but " + shape_of(target) + " here");
  plan.write([=](std::vector<Copy>& copies) { copies.push_back({.stored = stored, .target = target}); });
}

at::Tensor fetched_copy(const at::Tensor& stored, c10::Device device, std::vector<Copy>& copies) {
  if (!is_dense(stored)) return stored.to(device, stored.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  return copies
      .emplace_back(Copy{.stored = stored, .target = at::empty(stored.sizes(), stored.options().device(device))})
      .target;
}

void plan_module(const std::string& object, const NamedTensors& targets, const NamedTensors& saved, RestorePlan& plan) {
  std::map<std::string, at::Tensor> unused(saved.begin(), saved.end());
  for (const auto& [name, target] : targets) {
    const auto found = unused.extract(name);
    const std::string what = c10::str("'", name, "' of '", object, "'");
    if (!found) throw CheckpointError("the file lacks " + what + "; idist::load_weights loads a part of a model");
    plan_copy(what, target, found.mapped(), plan);
  }
  if (!unused.empty()) {
    throw CheckpointError("the file has '" + unused.begin()->first + "' in '" + object + "', which has none here");
  }
}

// The vector takes the file's length and shapes, except that what is trained must stay the tensor that it is.
void plan_vector(const std::string& object, std::vector<at::Tensor>& targets, const NamedTensors& saved,
                 RestorePlan& plan) {
  std::vector<at::Tensor> stored(decode<std::int64_t>(saved.front().second));
  for (const auto& [key, tensor] : std::span(saved).subspan(1)) stored.at(std::stoul(key)) = tensor;
  for (std::size_t index = 0; index < targets.size(); ++index) {
    if (!targets[index].defined() || !targets[index].requires_grad()) continue;
    const std::string what = c10::str("tensor ", index, " of '", object, "'");
    if (index >= stored.size() || !stored[index].defined()) throw CheckpointError("the file lacks " + what);
    if (!fits(targets[index], stored[index])) plan_copy(what, targets[index], stored[index], plan);
  }
  plan.write([&targets, stored](std::vector<Copy>& copies) {
    const c10::Device place = !targets.empty() && targets.front().defined() ? targets.front().device() : c10::kCPU;
    targets.resize(stored.size());
    for (std::size_t index = 0; index < stored.size(); ++index) {
      if (stored[index].defined() && fits(targets[index], stored[index])) {
        copies.push_back({.stored = stored[index], .target = targets[index]});
      } else {
        targets[index] = stored[index].defined() ? fetched_copy(stored[index], place, copies) : at::Tensor();
      }
    }
  });
}

bool is_of_its_kind(const Tracked& tracked, const SavedState::Entry& entry) {
  const auto* several = std::get_if<NamedTensors>(&entry);
  const std::optional first_key = several && !several->empty() ? std::optional(several->front().first) : std::nullopt;
  if (std::holds_alternative<ModuleState>(tracked.object)) return several && first_key != "";
  if (std::holds_alternative<std::vector<at::Tensor>*>(tracked.object)) return first_key == size_key;
  if (std::holds_alternative<at::Tensor*>(tracked.object)) return !several;
  if (several) return std::holds_alternative<torch::optim::Optimizer*>(tracked.object) && first_key == "";
  return is_dense(std::get<at::Tensor>(entry)) && std::get<at::Tensor>(entry).scalar_type() == at::kByte;
}

// Has the tensors that must be read before anything changes replaced by copies of their values.
void fetch_early(const Tracked& tracked, SavedState::Entry& entry, std::vector<Copy>& copies) {
  if (auto* single = std::get_if<at::Tensor>(&entry)) {
    if (!std::holds_alternative<at::Tensor*>(tracked.object)) *single = fetched_copy(*single, c10::kCPU, copies);
  } else if (!std::holds_alternative<ModuleState>(tracked.object)) {
    for (auto& [key, tensor] : std::get<NamedTensors>(entry)) {
      if (key.empty() || key == size_key || key == archive_key) tensor = fetched_copy(tensor, c10::kCPU, copies);
    }
  }
}

void plan_object(const std::string& name, const Tracked& tracked, const SavedState::Entry& entry, RestorePlan& plan) {
  const auto& object = tracked.object;
  if (const auto* module = std::get_if<ModuleState>(&object)) {
    plan_module(name, (*module)(), std::get<NamedTensors>(entry), plan);
  } else if (const auto* tensors = std::get_if<std::vector<at::Tensor>*>(&object)) {
    plan_vector(name, **tensors, std::get<NamedTensors>(entry), plan);
  } else if (const auto* generator = std::get_if<at::Generator*>(&object)) {
    if (!(*generator)->defined()) throw CheckpointError("the generator '" + name + "' is undefined");
    plan.attempt([own = **generator, state = std::get<at::Tensor>(entry)] { set_state_of_generator(own, state); },
                 [own = **generator, state = state_of_generator(**generator)] { set_state_of_generator(own, state); });
  } else if (const auto* tensor = std::get_if<at::Tensor*>(&object)) {
    const auto& stored = std::get<at::Tensor>(entry);
    if ((*tensor)->defined()) return plan_copy("'" + name + "'", **tensor, stored, plan);
    plan.write(
        [target = *tensor, stored](std::vector<Copy>& copies) { *target = fetched_copy(stored, c10::kCPU, copies); });
  }
}

}  // namespace

bool copy_rows(const at::Tensor& target, std::int64_t target_first, const at::Tensor& source,
               std::int64_t source_first) {
  if (target.dim() == 0) return target.copy_(source).defined();
  const std::int64_t first = std::max(target_first, source_first);
  const std::int64_t count =
      std::max<std::int64_t>(0, std::min(target_first + target.size(0), source_first + source.size(0)) - first);
  if (count > 0) target.narrow(0, first - target_first, count).copy_(source.narrow(0, first - source_first, count));
  return count == target.size(0);
}

void RestorePlan::run(TensorSource& source, const Group& group) {
  std::size_t begun = 0;
  try {
    on_all_or_none(group, object, [&] {
      for (const Attempt& attempt : attempts_) {
        object = attempt.object;
        ++begun;
        attempt.apply();
      }
    });
  } catch (...) {
    while (begun > 0) attempts_[--begun].undo();
    throw;
  }
  attempts_.clear();

  const c10::NoGradGuard no_grad;
  std::vector<Copy> copies;
  for (const auto& [name, write] : writes_) {
    const std::size_t before = copies.size();
    write(copies);
    for (Copy& copy : std::span(copies).subspan(before)) copy.object = name;
  }
  for (const Copy& copy : copies) {
    if (!is_dense(copy.stored)) copy.target.copy_(copy.stored);
  }
  std::erase_if(copies, [](const Copy& copy) { return !is_dense(copy.stored); });
  source.fetch(copies);
}

void restore(const TrackedObjects& objects, const SavedState::Entries& entries,
             const std::vector<at::Tensor>& generators, TensorSource& source, const Group& group) {
  SavedState::Entries taken;
  std::vector<Copy> early;
  on_all_or_none(group, "", [&] {
    for (const auto& [name, tracked] : objects) {
      const auto entry = entries.find(name);
      if (entry == entries.end() && tracked.is_optional) continue;
      if (entry == entries.end())
        throw CheckpointError("the file has no '" + name + "'; if that is new, track it with {.optional = true}");
      if (!is_of_its_kind(tracked, entry->second))
        throw CheckpointError("'" + name + "' is of another kind in the file");
      fetch_early(tracked, taken[name] = entry->second, early);
    }
  });
  source.fetch(early);
  early.clear();

  RestorePlan plan;
  // Outside what may fail on one rank, since a state() may be collective.
  for (const auto& [name, entry] : taken) {
    const auto* value = std::get_if<JsonState>(&objects.at(name).object);
    if (value == nullptr) continue;
    plan.object = name;
    plan.attempt([value, bytes = std::get<at::Tensor>(entry)] { value->set(decode_json(bytes)); },
                 [value, earlier = value->get()] { value->set(earlier); });
  }
  std::string optimizer_in_hand;
  on_all_or_none(group, optimizer_in_hand, [&] {
    const ParameterNames names = parameter_names(objects);
    for (const auto& [name, entry] : taken) {
      const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&objects.at(name).object);
      plan.object = name;
      optimizer_in_hand = optimizer ? name : "";
      optimizer ? plan_optimizer(**optimizer, entry, names, source.has_all_shards(), plan)
                : plan_object(name, objects.at(name), entry, plan);
    }
  });
  taken.clear();
  plan.object = "the random generators";
  plan.attempt([&] { set_random_states(generators); }, [earlier = random_states()] { set_random_states(earlier); });
  plan.run(source, group);
}

}  // namespace idist::detail
