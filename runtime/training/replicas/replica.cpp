#include "runtime/training/replicas/replica.hpp"

#include <ATen/ops/atleast_1d.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <idist/training/distributed_data_parallel.hpp>
#include <idist/values.hpp>

#include "runtime/collectives/extension.hpp"
#include "runtime/supervision/warning.hpp"
#include "runtime/training/data/running_pass.hpp"
#include "runtime/training/replicas/living.hpp"

namespace idist::detail {
namespace {

// A tensor that only some ranks have converted, as for export, then has no counterpart.
std::string key_of(const std::string& name, const at::Tensor& tensor) { return name + "\n" + shape_of(tensor); }

std::vector<std::string> keys_of(const Fingerprints& prints) {
  std::vector<std::string> keys;
  for (const auto& [key, _] : prints) keys.push_back(key);
  return keys;
}

void require_no_drift(const Fingerprints& mine, int reference, const Group& group) {
  std::vector<std::string> names = differing(mine, reference, group);
  for (std::string& name : names) name.resize(name.rfind('\n'));
  if (const auto found = first_finding(some_of(names), group))
    throw drift_error(found->second, reference, found->first);
}

}  // namespace

struct Replica::LastLook {
  const Replica* replica;  // null once there is nothing more to see
  Fingerprints prints;
  std::int64_t edits = 0;  // since the last averaged pass
  Fingerprints witness;    // at that pass
};

// A model is usually gone by the end of the job, and ranks need not destroy theirs at the same point of their calls.
class Replica::LastLooks final : public Attachment {
 public:
  static constexpr std::size_t most_models = 256;

  void conclude(const Group& group, bool may_use_devices) override {
    for (const auto& look : looks) {
      if (look->replica) look->replica->take_last_look(may_use_devices);
    }
    for (const auto& look : looks) {
      const bool is_first_apart = was_changed_for_export(*look, group);
      if (is_first_apart && group.rank() == 0) look->prints.clear();
      require_no_drift(look->prints, group.ranks()[is_first_apart ? 1 : 0], group);
    }
  }

  std::deque<std::shared_ptr<LastLook>> looks;

 private:
  // The first rank often loads the best weights, or their average, after the last step.
  static bool was_changed_for_export(const LastLook& look, const Group& group) {
    const std::vector<std::int64_t> edits = all_gather(look.edits, group);
    if (edits[0] != edits[1]) return edits[0] > edits[1];
    // No version shows a change through data() or to(). Drift would have shown in the witness before.
    const int first = group.ranks()[0], second = group.ranks()[1];
    const bool agreed = differing(look.witness, second, group, /*or_lacks=*/true).empty();
    const std::vector<std::string> changed = differing(look.prints, second, group);
    const bool is_all_changed = !look.witness.empty() && std::ranges::count(changed, look.witness.begin()->first) > 0;
    if (!broadcast(agreed && is_all_changed, first, group)) return false;
    if (group.rank() == 0) {
      warn(c10::str("rank ", first, " ends with another model than rank ", second,
                    ", with which it agreed at the last backward pass"));
    }
    return true;
  }
};

Replica::Replica(std::shared_ptr<torch::nn::Module> module, Group group)
    : module_(std::move(module)),
      group_(std::move(group)),
      parameters_(shared_among(module_->named_parameters().pairs())) {
  const PurposeScope scope(Purpose::Wrapping, group_);
  verify_replicas(*module_, group_);
  broadcast_state(*module_, group_.ranks().front(), group_);
  for (const auto& [_, parameter] : parameters_) addresses_.insert(parameter.unsafeGetTensorImpl());
  versions_at_last_pass_ = versions();
  follow_weight();
  auto& looks = attached<LastLooks>(group_)->looks;
  if (looks.size() == LastLooks::most_models) looks.pop_front();
  last_look_ = looks.emplace_back(std::make_shared<LastLook>(LastLook{this}));
  Living<Replica>::add(this);
}

Replica::~Replica() {
  Living<Replica>::remove(this);
  // After a failure, a device may never answer.
  if (last_look_->replica && last_look_.use_count() > 1 && std::uncaught_exceptions() == 0) take_last_look(true);
  last_look_->replica = nullptr;
}

void Replica::take_last_look(bool may_use_devices) const try {
  last_look_->replica = nullptr;
  last_look_->edits = versions() - versions_at_last_pass_;
  const bool is_on_cpu = std::ranges::all_of(parameters_, [](const auto& each) { return each.second.is_cpu(); });
  if (!may_use_devices && !is_on_cpu) return;
  last_look_->prints = fingerprints();
  if (const auto& [named, rows] = witness_; named)
    last_look_->witness[key_of(named->first, named->second)] = fingerprint(rows);
} catch (const std::exception&) {
  // Its device has failed, which the program has heard from its own calls.
  last_look_->prints.clear();
}

Replica* Replica::holding(const void* parameter) {
  Replica* found = nullptr;
  Living<Replica>::each([&](Replica& replica) { found = replica.addresses_.contains(parameter) ? &replica : found; });
  return found;
}

std::int64_t Replica::versions() const {
  std::int64_t sum = 0;
  for (const auto& [_, parameter] : parameters_) sum += parameter.is_inference() ? 0 : parameter._version();
  return sum;
}

Fingerprints Replica::fingerprints() const {
  Fingerprints prints;
  for (const auto& [name, parameter] : parameters_) {
    if (!is_allowed_to_differ(parameter)) prints[key_of(name, parameter)] = fingerprint(parameter);
  }
  return prints;
}

// An input that needs a gradient is a leaf too, but is not the same tensor with other values some steps later.
Fingerprints Replica::trained_strays() {
  const auto earlier = std::exchange(strays_, {});
  std::vector<at::Tensor> leaves;
  if (const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph()) {
    for (torch::autograd::Node* node : *nodes) {
      if (const auto* leaf = dynamic_cast<torch::autograd::AccumulateGrad*>(node)) leaves.push_back(leaf->variable);
    }
  }
  // Those with a backward pass of their own.
  for (Joinable* each : Living<Joinable>::all()) std::ranges::copy(each->trained_tensors(), std::back_inserter(leaves));

  Fingerprints changed, unchanged;  // by shape
  for (const at::Tensor& leaf : leaves) {
    const void* address = leaf.unsafeGetTensorImpl();
    if (holding(address) != nullptr || is_allowed_to_differ(leaf) || strays_.contains(address)) continue;
    const Fingerprint print = fingerprint(leaf);
    strays_.try_emplace(address, leaf.getIntrusivePtr(), print.checksum);
    if (!earlier.contains(address)) continue;
    Fingerprint& sum = (earlier.at(address).second == print.checksum ? unchanged : changed)[shape_of(leaf)];
    sum = {sum.checksum + print.checksum, sum.projection + print.projection, sum.tolerance + print.tolerance};
  }
  // One that only other ranks have moved differs too.
  for (const std::vector<std::string>& shapes : all_gather(keys_of(changed), group_)) {
    for (const std::string& shape : shapes) changed.insert(unchanged.extract(shape));
  }
  return changed;
}

void Replica::after_pass() {
  versions_at_last_pass_ = versions();
  const auto trained = std::ranges::find_if(parameters_, [](const auto& each) { return each.second.grad().defined(); });
  constexpr std::int64_t witnessed_rows = 2;
  if (trained != parameters_.end())
    witness_ = {&*trained, at::atleast_1d(trained->second.detach()).slice(0, 0, witnessed_rows).clone()};
  if (!std::has_single_bit(++passes_)) return;
  const int first = group_.ranks().front();
  const auto first_of = [&](const Fingerprints& prints) {
    const std::vector<std::string> names = differing(prints, first, group_);
    return first_finding(names.empty() ? "" : names.front(), group_);
  };
  try {
    if (const auto found = first_of(RunningPass::orders())) {
      throw MismatchError(c10::str(
          found->second, " has one order on rank ", first, " and another on rank ", found->first,
          ", so some samples repeat and others are never seen; give it the same seed and ", "epoch on all ranks"));
    }
    if (const auto found = first_of(trained_strays())) {
      throw MismatchError(c10::str(
          "a parameter outside the wrapped model, of shape ", found->second,
          ", is being trained and differs between rank ", first, " and rank ", found->first,
          ", since its gradient is not averaged; register it in the model before ",
          "auto_model, or wrap its module too. If each rank is to have its own, pass it to idist::allow_to_differ"));
    }
    require_no_drift(trains_locally ? Fingerprints() : fingerprints(), first, group_);
  } catch (const MismatchError&) {
    last_look_->replica = nullptr;
    throw;
  }
}

void Replica::follow_weight() {
  const double earlier = std::exchange(weight_, RunningPass::weight(group_));
  if (earlier == weight_ || !has_local_gradients) return;
  for (const auto& [_, parameter] : parameters_) {
    if (parameter.grad().defined()) parameter.grad().detach().mul_(earlier / weight_);
  }
}

void Replica::check_again_soon() {
  passes_ = 0;
  versions_at_last_pass_ = versions();
}

void Replica::check_no_new_parameters() const {
  for (const auto& parameter : module_->named_parameters()) {
    if (!parameter->requires_grad() || addresses_.contains(parameter->unsafeGetTensorImpl())) continue;
    if (holding(parameter->unsafeGetTensorImpl()) != nullptr || is_allowed_to_differ(*parameter)) continue;
    throw Error("the model got the parameter '" + parameter.key() + "' after it was wrapped, so that one is not " +
                "averaged; change the model first, or call auto_model again");
  }
}

std::unordered_set<const void*> replicated_parameters(const Group& group) {
  std::unordered_set<const void*> addresses;
  Living<Replica>::each([&](const Replica& replica) {
    if (!std::ranges::includes(replica.group().ranks(), group.ranks())) return;
    for (const auto& [_, parameter] : replica.parameters()) {
      if (!is_allowed_to_differ(parameter)) addresses.insert(parameter.unsafeGetTensorImpl());
    }
  });
  return addresses;
}

MismatchError drift_error(const std::string& what, int rank, int other_rank) {
  return MismatchError(c10::str("the copies of the model have drifted apart: rank ", rank, " and rank ", other_rank,
                                " differ in ", what,
                                ". Look for a rate or a change that only some ranks have, a no_sync() that covers the "
                                "last pass, or an optimizer ",
                                "that did not go through auto_optim, as LBFGS, join() and the backend horovod need. If "
                                "they are meant to differ, ",
                                "pass the parameters to idist::allow_to_differ"));
}

}  // namespace idist::detail
