#include "runtime/training/parallel/join.hpp"

#include <ATen/ops/empty.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <atomic>
#include <idist/context.hpp>
#include <idist/supervision.hpp>
#include <idist/values.hpp>

#include "runtime/base/stop_request.hpp"
#include "runtime/supervision/stop_request.hpp"
#include "runtime/training/checkpoint/capture.hpp"
#include "runtime/training/checkpoint/optimizer_entry.hpp"
#include "runtime/training/checkpoint/restore.hpp"
#include "runtime/training/checkpoint/shared_state.hpp"
#include "runtime/training/replicas/living.hpp"
#include "runtime/training/replicas/membership.hpp"
#include "runtime/training/replicas/replica.hpp"

namespace idist::detail {
namespace {

std::atomic<Join*> current_join;

// While it lives, an optimizer lacks the parameters that are each rank's own, and their state.
class OwnParametersAside {
 public:
  OwnParametersAside(const Tracked& object, const Group& group) {
    const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&object.object);
    if (optimizer == nullptr) return;
    optimizer_ = *optimizer;
    const std::unordered_set<const void*> replicated = replicated_parameters(group);
    for (auto& each : optimizer_->param_groups()) {
      parameters_.push_back(each.params());
      std::erase_if(each.params(),
                    [&](const at::Tensor& parameter) { return !replicated.contains(parameter.unsafeGetTensorImpl()); });
    }
    for (auto& [address, state] : optimizer_->state()) {
      if (!replicated.contains(address)) states_.emplace_back(address, std::move(state));
    }
    for (const auto& [address, _] : states_) optimizer_->state().erase(address);
  }
  OwnParametersAside(const OwnParametersAside&) = delete;
  OwnParametersAside& operator=(const OwnParametersAside&) = delete;
  ~OwnParametersAside() {
    for (std::size_t index = 0; index < parameters_.size(); ++index)
      optimizer_->param_groups()[index].params() = parameters_[index];
    for (auto& [address, state] : states_) optimizer_->state()[address] = std::move(state);
  }

 private:
  torch::optim::Optimizer* optimizer_ = nullptr;
  std::vector<std::vector<at::Tensor>> parameters_;
  std::vector<std::pair<void*, std::unique_ptr<torch::optim::OptimizerParamState>>> states_;
};

// Nothing for a tensor that is still undefined.
SavedState state_to_send(const std::string& name, const Tracked& object, const Group& group) {
  const auto* tensor = std::get_if<at::Tensor*>(&object.object);
  if (tensor != nullptr && !(*tensor)->defined()) return {};
  std::unordered_set<const void*> replicas = replicated_parameters(group);
  return capture({{name, object}}, replicas);
}

void add_fingerprints(const std::string& name, const Tracked& object, const Group& group, Fingerprints& prints) {
  prints[name] = {};
  if (const auto* value = std::get_if<JsonState>(&object.object)) {
    const nlohmann::json state = value->get();
    if (!state.is_object()) {
      prints[name] = fingerprint(encode_json(state));
      return;
    }
    for (const auto& [key, member] : state.items())
      prints[c10::str(name, "\n", key)] = fingerprint(encode_json(member));
    return;
  }
  const OwnParametersAside aside(object, group);
  for (const auto& [_, entry] : state_to_send(name, object, group).entries) {
    for (const auto& [key, tensor] : tensors_of(entry)) {
      if (is_allowed_to_differ(tensor)) prints[name].checksum = get_rank();
      if (!is_archive(object, key)) prints[c10::str(name, "\n", key)] = fingerprint(tensor);
    }
  }
}

// For a loop that calls exit() once it has saved.
void take_idle_ranks_along(int status) try {
  Join* join = current_join.exchange(nullptr);
  if (status != 0 && status != stop_request::exit_code) return;
  join->announce(JoinCall::Exit, nullptr, status);
  if (!join->is_idle()) join->catch_up();
} catch (const Error&) {
  // The group has failed, which the job reports as it concludes.
  return;
}

std::vector<Replica*> replicas_of(const Group& group) {
  std::vector<Replica*> replicas = Living<Replica>::all();
  std::erase_if(replicas, [&](const Replica* replica) { return !have_same_ranks(replica->group(), group); });
  return replicas;
}

}  // namespace

Joinable::Joinable() { Living<Joinable>::add(this); }

Joinable::~Joinable() { Living<Joinable>::remove(this); }

Join::Join(Group group, const JoinOptions& options)
    : group_(std::move(group)), options_(options), source_(group_.ranks().front()), busy_ranks_(group_.size()) {
  if (current_join != nullptr) throw Error("join() cannot be nested; one covers all models of the same ranks");
  const PurposeScope scope(Purpose::Join, group_);
  Fingerprints prints;
  for (const auto& [name, object] : missed_state()) add_fingerprints(name, object, group_, prints);
  for (const auto& names : all_gather(differing(prints, source_, group_, /*or_lacks=*/true), group_)) {
    private_.insert(names.begin(), names.end());
  }
  current_join = this;
  before_exit() = take_idle_ranks_along;
  if (group_.size() == get_world_size()) before_stop_request() = [this] { announce(JoinCall::StopRequest, nullptr); };
}

Join::~Join() {
  current_join = nullptr;
  before_exit() = nullptr;
  before_stop_request() = nullptr;
}

Join* Join::of(const Group& group) {
  Join* join = current_join;
  return join != nullptr && have_same_ranks(join->group_, group) ? join : nullptr;
}

void Join::run(const std::function<void()>& loop) {
  loop();
  is_idle_ = true;
  for (Announcement other; (other = exchange({})).call != 0;) {
    const auto call = static_cast<JoinCall>(other.call);
    const std::vector<Joinable*> callers = callers_of(call);
    if (call == JoinCall::StopRequest) {
      stop_requested();
    } else if (call == JoinCall::Exit) {
      catch_up();
      std::exit(static_cast<int>(other.argument));
    } else if (other.position < std::ssize(callers)) {
      callers[other.position]->stand_in(call, other.argument);
    } else {
      throw Error("another rank uses a Checkpoint, optimizer or model that it made inside join(); make it before");
    }
  }
  catch_up();
  for (Replica* replica : replicas_of(group_)) replica->check_again_soon();
}

std::vector<Joinable*> Join::callers_of(JoinCall call) const {
  std::vector<Joinable*> callers = Living<Joinable>::all();
  std::erase_if(callers, [&](const Joinable* each) { return !each->stands_in_for(call, group_); });
  return callers;
}

void Join::announce(JoinCall call, const Joinable* caller, std::int64_t argument) {
  if (is_idle_) return;
  const std::vector<Joinable*> callers = callers_of(call);
  exchange({static_cast<std::int64_t>(call), std::ranges::find(callers, caller) - callers.begin(), argument});
}

// Returns what the first busy rank has announced.
Join::Announcement Join::exchange(const Announcement& mine) {
  const PurposeScope scope(Purpose::Join, group_);
  const at::Tensor own = copy_of(&mine, sizeof mine, at::kLong);
  const at::Tensor gathered = all_gather_into(at::empty({group_.size(), own.numel()}, at::kLong), own, group_);
  const std::span all(static_cast<const Announcement*>(gathered.const_data_ptr()), group_.size());
  const auto is_busy = [](const Announcement& each) { return each.call != 0; };
  const auto first = std::ranges::find_if(all, is_busy);
  if (first == all.end()) return {};
  source_ = group_.ranks()[first - all.begin()];
  busy_ranks_ = static_cast<int>(std::ranges::count_if(all, is_busy));
  return *first;
}

TrackedObjects Join::missed_state() const {
  TrackedObjects all;
  int position = 0;
  for (Joinable* each : Living<Joinable>::all()) {
    const TrackedObjects objects = each->missed_state(group_);
    for (const auto& [name, object] : objects) {
      if (!object.is_per_rank) all.emplace(c10::str(position, " ", name), object);
    }
    position += objects.empty() ? 0 : 1;
  }
  return all;
}

void Join::catch_up() {
  if (!has_idle_ranks()) return;
  const PurposeScope scope(Purpose::Join);
  for (const Replica* replica : replicas_of(group_)) broadcast_state(replica->module(), source_, group_);
  TrackedObjects objects = missed_state();
  std::erase_if(objects, [&](const auto& each) { return private_.contains(each.first); });
  for (const auto& [name, object] : objects) {
    const auto next = private_.lower_bound(name + "\n");
    const bool is_private = next != private_.end() && next->starts_with(name + "\n");
    if (!is_private && !std::holds_alternative<JsonState>(object.object)) catch_up_tensors(name, object);
  }
  for (const auto& [name, object] : objects) {
    if (const auto* value = std::get_if<JsonState>(&object.object)) catch_up_value(name, *value);
  }
}

void Join::catch_up_value(const std::string& name, const JsonState& value) {
  const nlohmann::json mine = value.get();
  nlohmann::json merged = broadcast(mine, source_, group_);
  if (merged.is_object() && mine.is_object()) {
    for (auto key = private_.lower_bound(name + "\n"); key != private_.end() && key->starts_with(name + "\n"); ++key) {
      const std::string member = key->substr(name.size() + 1);
      merged.erase(member);
      if (mine.contains(member)) merged[member] = mine[member];
    }
  }
  if (merged != mine) value.set(merged);
}

void Join::catch_up_tensors(const std::string& name, const Tracked& object) {
  Fingerprints prints;
  add_fingerprints(name, object, group_, prints);
  // An optimizer's archive cannot be compared.
  const bool is_behind = !differing(prints, source_, group_, /*or_lacks=*/true).empty() ||
                         (is_archive(object, archive_key) && get_rank() != source_);
  if (!all_reduce(is_behind, Op::Or, group_)) return;
  const OwnParametersAside aside(object, group_);
  SharedState sent(get_rank() == source_ ? state_to_send(name, object, group_) : SavedState(), source_, group_);
  TrackedObjects behind;
  if (is_behind) behind.emplace(name, object).first->second.is_optional = true;
  restore(behind, sent.saved().entries, {}, sent, group_);
}

}  // namespace idist::detail
