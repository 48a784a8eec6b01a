#include "runtime/training/parallel/reducer.hpp"

#include <ATen/core/functional.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>
#include <idist/collectives.hpp>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/shared_memory.hpp>
#include <limits>
#include <numeric>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "runtime/collectives/backend_queries.hpp"
#include "runtime/supervision/warning.hpp"
#include "runtime/training/parallel/replica.hpp"

namespace idist::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

// LibTorch's LambdaPostHook would bring in the headers of its compiler.
struct CallbackHook final : autograd::FunctionPostHook {
  explicit CallbackHook(std::function<void()> function) : callback(std::move(function)) {}
  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    callback();
    return outputs;
  }
  std::function<void()> callback;
};

// Routes all outputs through one node, so that a backward pass also reaches what is behind an output that the loss
// ignores. The other ranks may use that output, and wait for this rank's buckets and SyncBatchNorm layers.
struct Sink : autograd::Function<Sink> {
  static variable_list forward(autograd::AutogradContext* context, at::TensorList outputs) {
    context->set_materialize_grads(false);
    variable_list copies;
    for (const at::Tensor& output : outputs) copies.push_back(output.clone());
    return copies;
  }
  static variable_list backward(autograd::AutogradContext* /*context*/, variable_list gradients) { return gradients; }
};

// Whether `gradient` is laid out as `view` is, in memory that LibTorch gave it and that holds nothing else.
bool is_whole_storage(const at::Tensor& gradient, const at::Tensor& view) {
  const c10::Storage& storage = gradient.storage();
  return storage.resizable() && storage.nbytes() == view.nbytes() && gradient.storage_offset() == 0 &&
         gradient.strides() == view.strides() && !gradient.is_conj() && !gradient.is_neg() && !gradient.requires_grad();
}

void route_through_sink(std::vector<at::Tensor*> outputs) {
  std::erase_if(outputs, [](const at::Tensor* output) { return !output->requires_grad(); });
  if (outputs.empty()) return;
  const variable_list roots = c10::fmap(outputs, [](const at::Tensor* output) { return *output; });
  const variable_list routed = Sink::apply(at::TensorList(roots));
  for (std::size_t index = 0; index < outputs.size(); ++index) *outputs[index] = routed[index];
}

}  // namespace

Reducer::Reducer(const torch::nn::Module& module, DdpOptions options, Handlers handlers)
    : divisor(options.group.size()),
      options_(std::move(options)),
      handlers_(std::move(handlers)),
      shares_memory_(benefits_from_shared_memory(options_.group)) {
  std::unordered_set<const void*> sparse;
  const auto note_sparse = [&](const auto* layer) {
    if (layer != nullptr && layer->options.sparse()) sparse.insert(layer->weight.unsafeGetTensorImpl());
  };
  module.apply([&](const torch::nn::Module& layer) {
    note_sparse(layer.as<torch::nn::Embedding>());
    note_sparse(layer.as<torch::nn::EmbeddingBag>());
  });
  for (const auto& [name, tensor] : distinct(module.named_parameters().pairs())) {
    if (!tensor.requires_grad()) continue;
    const auto accumulator = autograd::impl::grad_accumulator(tensor);
    const auto key = accumulator->add_post_hook(
        std::make_unique<CallbackHook>([this, index = parameters_.size()] { on_gradient(parameters_[index]); }));
    parameters_.push_back({name, tensor, sparse.contains(tensor.unsafeGetTensorImpl()), accumulator, key});
  }
}

Reducer::~Reducer() {
  for (const Parameter& parameter : parameters_) parameter.accumulator->del_post_hook(parameter.hook_key);
}

// For each parameter, 1 + the sequence number of the oldest node of the graph that uses it; or 0 if none does.
std::vector<std::uint64_t> Reducer::first_uses(const std::vector<at::Tensor*>& outputs) const {
  std::unordered_map<const autograd::Node*, std::uint64_t> oldest_user;
  std::vector<const autograd::Node*> pending;
  const auto reach = [&](const autograd::Node* node, std::uint64_t user) {
    if (node == nullptr) return;
    const auto [entry, is_new] = oldest_user.try_emplace(node, user);
    entry->second = std::min(entry->second, user);
    if (is_new) pending.push_back(node);
  };
  for (const at::Tensor* output : outputs) {
    reach(autograd::impl::gradient_edge(*output).function.get(), std::numeric_limits<std::uint64_t>::max());
  }
  while (!pending.empty()) {
    const autograd::Node* node = pending.back();
    pending.pop_back();
    for (const auto& edge : node->next_edges()) reach(edge.function.get(), node->sequence_nr() + 1);
  }
  return c10::fmap(parameters_, [&](const Parameter& parameter) { return oldest_user[parameter.accumulator.get()]; });
}

// The engine runs nodes from the newest to the oldest, so a gradient is complete when its oldest user has run.
std::vector<std::size_t> Reducer::completion_order(const std::vector<at::Tensor*>& outputs) const {
  const std::vector<std::uint64_t> uses = first_uses(outputs);
  std::vector<std::size_t> order(uses.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t index) { return uses[index]; });
  return order;
}

void Reducer::make_buckets(const std::vector<std::size_t>& order) {
  const auto tensors = c10::fmap(parameters_, [](const Parameter& parameter) { return parameter.tensor; });
  const auto sparse = c10::fmap(parameters_, [](const Parameter& parameter) { return parameter.is_sparse; });
  const std::size_t first_bytes = std::min<std::size_t>(1 << 20, options_.bucket_bytes);
  for (const auto& members : assign_buckets(tensors, order, sparse, first_bytes, options_.bucket_bytes)) {
    for (const std::size_t index : members) parameters_[index].bucket = buckets_.size();
    Bucket& bucket = buckets_.emplace_back(Bucket{members});
    if (sparse[members.front()]) continue;
    allocate(bucket);
    bucket.loan = std::make_shared<at::Tensor>(bucket.flat);
  }
}

void Reducer::allocate(Bucket& bucket) {
  // Each part is aligned as a tensor of its own is, since kernels may add up in another order where it is not.
  const at::Tensor& first = parameters_[bucket.members.front()].tensor;
  const std::int64_t unit = std::max<std::int64_t>(1, (first.is_cpu() ? 64 : 512) / first.element_size());
  const auto room_of = [&](const at::Tensor& tensor) { return (tensor.numel() + unit - 1) / unit * unit; };
  std::int64_t elements = 0;
  for (const std::size_t index : bucket.members) elements += room_of(parameters_[index].tensor);
  bucket.flat = at::zeros({elements}, first.options());
  std::int64_t offset = 0;
  for (const std::size_t index : bucket.members) {
    const at::Tensor& tensor = parameters_[index].tensor;
    const at::Tensor part = bucket.flat.narrow(0, std::exchange(offset, offset + room_of(tensor)), tensor.numel());
    // Autograd wants a gradient to have its parameter's strides. zero_grad() detaches it in place, which a view
    // forbids; variable_data() shares the memory without being one.
    parameters_[index].view = (tensor.is_non_overlapping_and_dense() ? part.as_strided(tensor.sizes(), tensor.strides())
                                                                     : part.view(tensor.sizes()))
                                  .variable_data();
  }
  if (!first.is_cpu() || !shares_memory_) return;
  try {
    move_to_shared_memory(bucket.flat);
  } catch (const Error& error) {
    shares_memory_ = false;
    warn(std::string("gradients stay in ordinary memory, which is slower: ") + error.what());
  }
}

void Reducer::expect_backward(const std::vector<at::Tensor*>& outputs) {
  const std::lock_guard lock(mutex_);
  expects_backward_ = true;
  ready_ = 0;
  exchanges_.clear();
  unused_.clear();
  for (Bucket& bucket : buckets_) bucket.ready = 0;
  for (Parameter& parameter : parameters_) parameter.is_ready = false;
  if (!options_.find_unused_parameters) return;
  const std::vector<std::uint64_t> uses = first_uses(outputs);
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (uses[index] == 0) unused_.push_back(&parameters_[index]);
  }
  route_through_sink(outputs);
}

void Reducer::check_last_pass() const {
  if (ready_ == 0 || ready_ == parameters_.size()) return;
  constexpr std::size_t most_names = 10;
  std::string names;
  std::size_t missing = 0;
  for (const Parameter& parameter : parameters_) {
    if (!parameter.is_ready && ++missing <= most_names) names += (missing == 1 ? "'" : ", '") + parameter.name + "'";
  }
  if (missing > most_names) names += c10::str(" and ", missing - most_names, " more");
  throw Error(c10::str("the last backward pass on rank ", get_rank(), " gave no gradient to ", names,
                       ", so nothing was averaged; set find_unused_parameters, or freeze them before wrapping"));
}

GradientExchange Reducer::send(const at::Tensor& gradient) const {
  return {gradient, divisor, Op::Sum, options_.compression, options_.group};
}

void Reducer::on_gradient(Parameter& parameter) {
  const std::lock_guard lock(mutex_);
  const c10::NoGradGuard no_grad;
  parameter.was_used |= parameter.tensor.grad().defined();
  if (!expects_backward_) return;
  for (Parameter* unused : std::exchange(unused_, {})) mark_ready(*unused);
  mark_ready(parameter);
}

// Copies the gradient into its bucket, and sends every bucket whose turn has come.
void Reducer::mark_ready(Parameter& parameter) {
  if (std::exchange(parameter.is_ready, true)) {
    throw Error("'" + parameter.name + "' got a gradient after its bucket was filled; each parameter must be used " +
                "inside the model's forward(), and by one backward pass for each forward pass");
  }
  // At the last gradient, since the first may come from a pass within this one, as under activation checkpointing.
  if (++ready_ == parameters_.size()) autograd::Engine::get_default_engine().queue_callback([this] { finish_pass(); });
  if (Bucket& bucket = buckets_[parameter.bucket]; bucket.ready++ == 0 && bucket.loan.use_count() > 1) {
    // The program keeps its gradients from step to step. They keep that memory, and get copies from now on.
    bucket.loan.reset();
    allocate(bucket);
  }
  if (at::Tensor& gradient = parameter.tensor.mutable_grad(); !parameter.is_sparse && !gradient.defined()) {
    parameter.view.zero_();
  } else if (!parameter.is_sparse && !gradient.is_alias_of(parameter.view)) {
    parameter.view.copy_(gradient);
    if (options_.gradient_as_bucket_view) gradient = parameter.view;
  }
  for (const Bucket& bucket : std::span(buckets_).subspan(exchanges_.size())) {
    if (bucket.ready < bucket.members.size()) return;
    if (exchanges_.empty()) handlers_.sending();
    const at::Tensor& first = parameters_[bucket.members.front()].tensor;
    const at::Tensor& gradient = bucket.flat.defined() ? bucket.flat : first.grad();
    exchanges_.push_back(send(gradient.defined() ? gradient : empty_sparse_gradient(first)));
  }
}

// Gives the gradient its average. Moving its storage into the bucket does what a copy would, for all who refer to it.
void Reducer::deliver(Parameter& parameter) {
  at::Tensor& gradient = parameter.tensor.mutable_grad();
  const at::Tensor& view = parameter.view;
  const auto& loan = buckets_[parameter.bucket].loan;
  // The program may know the address of one that this pass has only added to.
  const bool is_new = parameter.was_used && gradient.defined() && gradient._version() == 0;
  if (options_.gradient_as_bucket_view) {
    gradient = view;
  } else if (!gradient.defined()) {
    gradient = view.clone();
  } else if (loan && is_new && is_whole_storage(gradient, view)) {
    using Loan = std::shared_ptr<at::Tensor>;
    const auto give_back = [](void* held) { delete static_cast<Loan*>(held); };
    gradient.storage().set_data_ptr_noswap({view.data_ptr(), new Loan(loan), give_back, view.device()});
  } else {
    gradient.copy_(view);
  }
}

void Reducer::finish_pass() {
  const std::lock_guard lock(mutex_);
  const c10::NoGradGuard no_grad;
  expects_backward_ = false;
  Work usage;
  if (options_.find_unused_parameters) {
    const at::Tensor used = at::empty({std::ssize(parameters_)}, at::kByte);
    std::ranges::transform(parameters_, used.mutable_data_ptr<std::uint8_t>(), &Parameter::was_used);
    usage = all_reduce_async(used, Op::Max, options_.group);
  }
  for (std::size_t number = 0; number < buckets_.size(); ++number) {
    const at::Tensor average = exchanges_[number].finish();
    for (const std::size_t index : buckets_[number].members) {
      Parameter& parameter = parameters_[index];
      // One that no rank has used keeps its gradient, or its lack of one.
      const bool is_used_here = parameter.was_used || !options_.find_unused_parameters;
      if (!is_used_here && usage.wait().const_data_ptr<std::uint8_t>()[index] == 0) continue;
      if (parameter.is_sparse) parameter.tensor.mutable_grad() = average;
      if (!parameter.is_sparse) deliver(parameter);
      parameter.was_used = false;
    }
  }
  exchanges_.clear();
  handlers_.finished();
}

void Reducer::contribute_zeros() const {
  const std::vector<GradientExchange> exchanges = c10::fmap(buckets_, [&](const Bucket& bucket) {
    const at::Tensor& first = parameters_[bucket.members.front()].tensor;
    return send(bucket.flat.defined() ? at::zeros_like(bucket.flat) : empty_sparse_gradient(first));
  });
  if (options_.find_unused_parameters) {
    all_reduce_async(at::zeros({std::ssize(parameters_)}, at::kByte), Op::Max, options_.group).wait();
  }
  for (const GradientExchange& exchange : exchanges) exchange.finish();
  handlers_.finished();
}

}  // namespace idist::detail
