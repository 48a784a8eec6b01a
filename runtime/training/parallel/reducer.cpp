#include "runtime/training/parallel/reducer.hpp"

#include <ATen/core/functional.h>
#include <c10/util/ScopeExit.h>
#include <malloc.h>

#include <algorithm>
#include <idist/training/sync_batch_norm.hpp>
#include <idist/values.hpp>
#include <numeric>

#include "runtime/collectives/lazy_device.hpp"
#include "runtime/training/data/running_pass.hpp"
#include "runtime/training/parallel/join.hpp"
#include "runtime/training/parallel/shards.hpp"
#include "runtime/training/replicas/membership.hpp"

namespace idist::detail {

Reducer::Reducer(Replica& replica, DdpOptions options)
    : replica_(replica),
      options_(std::move(options)),
      pass_(attached<BackwardPass>(options_.group)),
      buffers_(distinct_tensors(shared_among(replica.module().named_buffers().pairs()))) {
  const auto is_synced = [](const auto& layer) { return layer->template as<SyncBatchNorm>() != nullptr; };
  has_sync_batch_norm_ = std::ranges::any_of(replica.module().modules(false), is_synced);
  for (const auto& [_, tensor] : replica.parameters()) {
    Parameter& parameter = parameters_.emplace_back();
    parameter.tensor = tensor;
    parameter.hook.emplace(tensor, [this, &parameter] { on_gradient(parameter); });
    if (is_lazy(tensor.device())) options_.gradient_as_bucket_view = false;
  }
}

Reducer::~Reducer() {
  const std::lock_guard lock(pass_->mutex);
  pass_->leave(*this);
}

int Reducer::source() const {
  const Join* join = Join::of(options_.group);
  return join ? join->source() : options_.group.ranks().front();
}

double Reducer::divisor() const {
  const Join* join = Join::of(options_.group);
  return join ? join->divisor() : options_.group.size();
}

void Reducer::on_output_gradient() {
  const std::lock_guard lock(pass_->mutex);
  const c10::NoGradGuard no_grad;
  enter_pass();
}

void Reducer::enter_pass() {
  if (!pass_->enter(*this)) return;
  if (local_gradient_ && local_gradient_->first->tensor._version() != local_gradient_->second) {
    replica_.trains_locally = true;
  }
  is_averaged_ = is_averaging;
  replica_.has_local_gradients = !is_averaged_;
  if (!is_averaged_) return;
  local_gradient_.reset();
  weight_ = RunningPass::weight(options_.group);
  begin_pass(has_plan_ && !is_plan_stale());
  for (Parameter& parameter : parameters_) {
    if (parameter.bucket && !parameter.tensor.requires_grad())
      parameter.bucket->pack(parameter.member, parameter.is_used);
  }
}

bool Reducer::is_plan_stale() const {
  return std::ranges::any_of(parameters_, [](const Parameter& parameter) {
    if (!parameter.bucket) return !parameter.is_trained && parameter.tensor.requires_grad();
    return parameter.is_irregular || !parameter.bucket->fits(parameter.member) || !parameter.hook->is_alone();
  });
}

void Reducer::begin_pass(bool keeps_plan) {
  has_plan_ = keeps_plan;
  is_open_ = false;
  reached_ = sent_ = 0;
  if (!has_plan_) buckets_.clear();
  for (Bucket& bucket : buckets_) bucket.begin();
  for (Parameter& parameter : parameters_) {
    parameter.gradients = 0;
    if (!has_plan_) parameter.bucket = nullptr;
  }
}

void Reducer::on_gradient(Parameter& parameter) {
  const std::lock_guard lock(pass_->mutex);
  const c10::NoGradGuard no_grad;
  enter_pass();
  parameter.is_used = true;
  if (!is_averaged_) {
    local_gradient_.emplace(&parameter, parameter.tensor._version());
    return;
  }
  if (parameter.gradients++ > 0) return;
  parameter.place = reached_++;
  // To read it now would run the pass so far, and again for the next gradient.
  if (is_lazy(parameter.tensor.device())) return;
  if (!parameter.bucket || parameter.bucket->is_packed(parameter.member)) return;
  parameter.bucket->pack(parameter.member, /*is_used=*/true);
  if (parameter.bucket->is_full()) pass_->send_ready();
}

// Comes before the first call of a pass.
void Reducer::open() {
  if (std::exchange(is_open_, true)) return;
  if (Join* join = Join::of(options_.group)) join->announce(JoinCall::Backward, this, has_plan_ ? 1 : 0);
  const PurposeScope meeting(Purpose::Backward, options_.group);
}

void Reducer::make_plan() {
  enum Verdict : std::uint8_t { Frozen, Regular, Loose };
  std::vector<std::uint8_t> verdicts;
  for (const Parameter& parameter : parameters_) {
    const at::Tensor& gradient = parameter.tensor.grad();
    const bool is_regular = parameter.gradients == 1 && gradient.defined() && !gradient.is_sparse() &&
                            !parameter.is_irregular && parameter.hook->is_alone();
    const bool is_trained = parameter.is_trained || parameter.tensor.requires_grad();
    verdicts.push_back(is_idle_ || !is_trained ? Frozen : is_regular ? Regular : Loose);
  }
  verdicts = highest_of(verdicts, options_.group);
  std::vector<std::size_t> order;
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    parameters_[index].is_trained = verdicts[index] != Frozen;
    if (verdicts[index] == Regular) order.push_back(index);
  }
  std::ranges::sort(order, {}, [&](std::size_t index) { return parameters_[index].place; });
  order = broadcast(order, source(), options_.group);

  const auto tensors = c10::fmap(parameters_, [](const Parameter& parameter) { return parameter.tensor; });
  const bool saves_memory = std::ranges::any_of(tensors, Shards::is_wanted_for);
  const std::size_t first_bytes = std::min<std::size_t>(1 << 20, options_.bucket_bytes);
  for (const auto& members :
       assign_buckets(tensors, order, std::vector<bool>(tensors.size()), first_bytes, options_.bucket_bytes)) {
    Bucket& bucket = buckets_.emplace_back(c10::fmap(members, [&](std::size_t index) { return tensors[index]; }),
                                           options_, saves_memory);
    bucket.begin();
    for (std::size_t member = 0; member < members.size(); ++member) {
      Parameter& parameter = parameters_[members[member]];
      parameter.bucket = &bucket;
      parameter.member = member;
      // Before the next bucket takes memory.
      if (!is_idle_) bucket.pack(member, parameter.is_used);
    }
    // malloc keeps what the gradients had, and cannot put a bucket there.
    if (saves_memory) ::malloc_trim(0);
  }
  has_plan_ = true;
}

// Ranks whose buckets fill at different times would order them differently among the pass's other collectives.
bool Reducer::sends_early() const {
  return !options_.find_unused_parameters || !(has_sync_batch_norm_ || BackwardPass::may_have_collectives);
}

void Reducer::send(Bucket& bucket) {
  const PurposeScope scope(Purpose::Backward);
  open();
  is_idle_ ? bucket.send_zeros(divisor()) : bucket.send(weight_, divisor());
  ++sent_;
}

// Ranks without batches make one model's calls after the other's.
bool Reducer::may_overlap_others() const { return Join::of(options_.group) == nullptr; }

bool Reducer::send_ready() {
  if (!is_averaged_) return true;
  if (!has_plan_ || !sends_early()) return false;
  while (sent_ < buckets_.size() && buckets_[sent_].is_full()) send(buckets_[sent_]);
  return is_open_ && sent_ == buckets_.size() && may_overlap_others();
}

void Reducer::send_rest() {
  if (!is_averaged_) return;
  const c10::NoGradGuard no_grad;
  const PurposeScope scope(Purpose::Backward);
  open();
  if (!has_plan_) make_plan();
  for (const Parameter& parameter : parameters_) {
    if (is_idle_ || !parameter.bucket || parameter.bucket->is_packed(parameter.member)) continue;
    parameter.bucket->pack(parameter.member, parameter.is_used);
  }
  while (sent_ < buckets_.size()) send(buckets_[sent_]);
}

void Reducer::finish() {
  if (!is_averaged_) return;
  const c10::NoGradGuard no_grad;
  const PurposeScope scope(Purpose::Backward);
  send_rest();
  // While the buckets travel.
  replica_.check_no_new_parameters();
  for (Bucket& bucket : buckets_) bucket.wait();

  // A bucket's member that got further gradients is averaged again. Its gradient is then all of this rank's, or else
  // what came after the bucket took the first.
  std::vector<at::Tensor> gradients;
  std::vector<bool> used;
  const Join* join = Join::of(options_.group);
  // Hosts that met at every step could not run ahead of their devices, so there the ranks must be irregular together.
  bool has_loose = join != nullptr || options_.find_unused_parameters ||
                   (!parameters_.empty() && parameters_.front().tensor.is_cpu());
  for (const Parameter& parameter : parameters_) {
    const bool is_loose = parameter.bucket ? parameter.gradients > 1 : parameter.is_trained;
    has_loose |= is_loose;
    gradients.push_back(is_idle_ ? at::Tensor() : parameter.tensor.grad());
    used.push_back(is_loose && parameter.is_used && !is_idle_);
  }
  std::vector<at::Tensor> averages(parameters_.size());
  if (has_loose) {
    const auto tensors = c10::fmap(parameters_, [](const Parameter& parameter) { return parameter.tensor; });
    averages =
        reduce_irregular(tensors, gradients, used, {weight_, divisor(), Op::Sum, options_.compression}, options_.group);
  }
  gradients.clear();

  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    Parameter& parameter = parameters_[index];
    const at::Tensor& average = averages[index];
    parameter.is_irregular |= parameter.bucket && average.defined();
    if (is_idle_) continue;
    parameter.is_used = false;
    if (parameter.bucket && (!average.defined() || parameter.bucket->takes_gradients())) {
      parameter.bucket->deliver(parameter.member);
      if (average.defined()) parameter.tensor.grad().add_(average);
    } else if (average.defined()) {
      parameter.tensor.mutable_grad() = average;
    }
  }
  // Python does this before the next forward pass, which hangs an evaluation in which some rank has no batch.
  if (options_.broadcast_buffers) broadcast_fused(buffers_, source(), options_.group);
  if (!join || !join->has_idle_ranks()) replica_.after_pass();
}

void Reducer::stand_in(JoinCall /*call*/, std::int64_t keeps_plan) {
  const std::lock_guard lock(pass_->mutex);
  const auto resume = c10::make_scope_exit([&] { is_idle_ = false; });
  is_idle_ = is_averaged_ = true;
  begin_pass(keeps_plan != 0);
  finish();
}

bool Reducer::stands_in_for(JoinCall call, const Group& joining) const {
  return call == JoinCall::Backward && have_same_ranks(options_.group, joining);
}

}  // namespace idist::detail
