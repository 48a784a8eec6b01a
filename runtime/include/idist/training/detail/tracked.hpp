// The kinds of object whose state the library can save, or bring from one rank to another. Not part of the API.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <idist/group.hpp>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
class LRScheduler;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim

#pragma GCC visibility push(default)
namespace idist::detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// Parameters, then buffers, under the names of Python's state_dict.
NamedTensors state_of(const torch::nn::Module& module);

// By its members, since TorchScript's header takes long to compile.
template <class T>
concept ScriptModule = requires(const T& module) {
  module._ivalue();
  module.named_buffers();
};

template <ScriptModule Script>
NamedTensors state_of(const Script& module) {
  NamedTensors state;
  for (const auto& each : module.named_parameters()) state.emplace_back(each.name, each.value);
  for (const auto& each : module.named_buffers()) state.emplace_back(each.name, each.value);
  return state;
}

// Through pointers, since LibTorch's classes may be incomplete here.
template <class T>
concept AnyModule = std::is_convertible_v<const T*, const torch::nn::Module*> || ScriptModule<T>;

// A module, or a holder, pointer or wrapper of one.
template <class T>
concept HasWeights = AnyModule<T> || AnyModule<std::remove_cvref_t<decltype(*std::declval<const T&>())>>;

template <HasWeights Model>
const auto& module_in(const Model& model) {
  if constexpr (AnyModule<Model>) {
    return model;
  } else {
    return *model;
  }
}

using ModuleState = std::function<NamedTensors()>;
struct JsonState {
  std::function<nlohmann::json()> get;
  std::function<void(const nlohmann::json&)> set;
};

struct Tracked {
  std::variant<ModuleState, JsonState, torch::optim::Optimizer*, at::Tensor*, std::vector<at::Tensor>*, at::Generator*>
      object;
  bool is_per_rank = false;
  bool is_optional = false;
  // It is no mistake if the ranks' states differ.
  bool may_differ = false;
};
using TrackedObjects = std::map<std::string, Tracked>;

template <class T>
concept Stateful = requires(T& object) { object.load_state(object.state()); };

template <Stateful T>
JsonState own_state_of(T& object) {
  return {[&object] { return object.state(); }, [&object](const nlohmann::json& state) { object.load_state(state); }};
}

JsonState json_state_of(torch::optim::LRScheduler* scheduler);
JsonState json_state_of(torch::optim::ReduceLROnPlateauScheduler* scheduler);

// The calls that a rank may make inside join(), and that ranks without batches must then make too.
enum class JoinCall : std::uint8_t {
  None,
  Backward,
  Step,
  Loss,
  Save,
  SaveAsync,
  SaveIfBest,
  Commit,
  StopRequest,
  Exit
};

// An object with state that a rank misses while it waits in join(). Ranks pair theirs by the order of their making.
class Joinable {
 public:
  virtual ~Joinable();
  virtual TrackedObjects missed_state(const Group& /*joining*/) { return {}; }
  virtual std::vector<at::Tensor> trained_tensors() { return {}; }
  // Makes the call that the busy ranks have announced.
  virtual void stand_in(JoinCall /*call*/, std::int64_t /*argument*/) {}
  virtual bool stands_in_for(JoinCall /*call*/, const Group& /*joining*/) const { return false; }

 protected:
  Joinable();
  Joinable(const Joinable& /*other*/) : Joinable() {}
  Joinable& operator=(const Joinable&) = default;
};

}  // namespace idist::detail
#pragma GCC visibility pop
