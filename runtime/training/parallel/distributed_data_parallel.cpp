// c10d::Reducer fills the buckets and tells when each is ready. The sending is done here, through the library's own
// collectives, so that their errors and checks cover gradients too.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/embedding.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/shared_memory.hpp>
#include <idist/training/distributed_data_parallel.hpp>
#include <idist/training/sync_batch_norm.hpp>
#include <idist/values.hpp>
#include <limits>
#include <numeric>
#include <torch/csrc/distributed/c10d/reducer.hpp>
#include <unordered_map>
#include <unordered_set>

#include "runtime/collectives/backend_queries.hpp"
#include "runtime/supervision/warning.hpp"
#include "runtime/training/parallel/fusion.hpp"
#include "runtime/training/parallel/replica.hpp"

namespace idist::detail {
namespace {

using torch::autograd::variable_list;

// Routes all outputs through one node, so that the parameters behind an output that the loss ignores are reached too.
struct Sink : torch::autograd::Function<Sink> {
  static variable_list forward(torch::autograd::AutogradContext* context, at::TensorList outputs) {
    context->set_materialize_grads(false);
    variable_list copies;
    for (const at::Tensor& output : outputs) copies.push_back(output.clone());
    return copies;
  }
  static variable_list backward(torch::autograd::AutogradContext* /*context*/, variable_list gradients) {
    return gradients;
  }
};

// The order in which a backward pass from `outputs` completes the gradients. The engine runs nodes from the newest to
// the oldest, so a parameter is complete when its oldest user has run. Unused ones come last.
std::vector<std::size_t> completion_order(const std::vector<at::Tensor>& parameters, const variable_list& outputs) {
  using torch::autograd::Node;
  std::unordered_map<const Node*, std::uint64_t> oldest_user;
  std::vector<const Node*> pending;
  const auto reach = [&](const Node* node, std::uint64_t user) {
    if (node == nullptr) return;
    const auto [entry, fresh] = oldest_user.try_emplace(node, user);
    entry->second = std::min(entry->second, user);
    if (fresh) pending.push_back(node);
  };
  for (const at::Tensor& output : outputs) reach(output.grad_fn().get(), std::numeric_limits<std::uint64_t>::max());
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    for (const auto& edge : node->next_edges()) reach(edge.function.get(), node->sequence_nr() + 1);
  }

  std::vector<std::uint64_t> age;
  age.reserve(parameters.size());
  for (const at::Tensor& one : parameters)
    age.push_back(oldest_user[torch::autograd::impl::grad_accumulator(one).get()]);
  std::vector<std::size_t> order(parameters.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, [&](std::size_t left, std::size_t right) { return age[left] > age[right]; });
  return order;
}

class Reducer : public c10d::Reducer {
 public:
  // Later versions of LibTorch take one more argument.
  template <class... Arguments>
  static std::unique_ptr<Reducer> make(const Arguments&... arguments) {
    if constexpr (std::is_constructible_v<c10d::Reducer, Arguments...>) {
      return std::make_unique<Reducer>(arguments...);
    } else {
      return std::make_unique<Reducer>(arguments..., std::vector<std::int64_t>());
    }
  }

  // c10d would regroup the buckets after the first step. Sums round differently in other buckets, so the first step
  // of a resumed run would differ from the same step of an unbroken one.
  template <class... Arguments>
  explicit Reducer(const Arguments&... arguments) : c10d::Reducer(arguments...) {
    has_rebuilt_bucket_ = true;
    // On seeing the unused parameters change, c10d would tell a logger that only Python sets, and crash.
    ddp_graph_static_ = false;
    untie_views();
  }

  void regroup(Buckets buckets) {
    initialize_buckets(std::move(buckets));
    untie_views();
  }

  // There the shm backend reduces them with no copy.
  void move_buckets_to_shared_memory() {
    try {
      for (const Bucket& bucket : buckets_) {
        if (!bucket.expect_sparse_gradient && bucket.gradients.is_cpu()) move_to_shared_memory(bucket.gradients);
      }
    } catch (const Error& error) {
      warn(std::string("gradients stay in ordinary memory, which is slower: ") + error.what());
    }
  }

  void expect_backward(const variable_list& outputs) {
    prepare_for_backward(outputs);
    std::ranges::fill(backward_stats_, not_ready);
  }

  // The parameters for which a backward pass that has ended is still waiting.
  std::vector<std::size_t> missing() const {
    std::vector<std::size_t> indices;
    for (std::size_t index = 0; require_finalize_ && index < backward_stats_.size(); ++index) {
      if (backward_stats_[index] == not_ready) indices.push_back(index);
    }
    return indices;
  }

 private:
  // LibTorch's zero_grad() detaches each gradient in place, which a view forbids. These share memory without being one.
  void untie_views() {
    for (Bucket& bucket : buckets_) {
      for (std::size_t index = 0; index < bucket.bucket_views_in.size(); ++index) {
        at::Tensor& view = bucket.bucket_views_in[index];
        at::Tensor& gradient = bucket.variables[index].mutable_grad();
        view = view.variable_data();
        if (gradient.defined() && gradient.is_alias_of(view)) gradient = view;
      }
    }
  }

  static constexpr std::int64_t not_ready = std::numeric_limits<std::int64_t>::min();
};

// What a rank is about to do. Under join() the ranks tell each other, and those that are done play along.
enum class Intent { Done, Order, Average };

class BucketSynchronizer final : public Synchronizer {
 public:
  BucketSynchronizer(const torch::nn::Module& module, DdpOptions options)
      : module_(module), options_(std::move(options)), source_(group().ranks().front()), divisor_(group().size()) {
    verify_replicas(module, group());
    broadcast_state(module, source_, group());
    for (const auto& [name, buffer] : distinct(module.named_buffers().pairs())) buffers_.push_back(buffer);
    list_parameters();
    if (parameters_.empty()) return;

    std::unordered_map<std::size_t, std::string> names;
    for (std::size_t index = 0; index < names_.size(); ++index) names[index] = names_[index];
    const auto limit = static_cast<std::int64_t>(options_.bucket_bytes);
    reducer_ = Reducer::make(parameters_, buckets_in(completion_order(parameters_, {})), process_group(group()),
                             sparse_, limit, options_.find_unused_parameters, options_.gradient_as_bucket_view, names,
                             limit, /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false);
    reducer_->register_comm_hook(std::make_unique<Hook>(*this));
  }

  void before_forward() override {
    if (!armed()) return;
    check_last_pass();
    reducer_->prepare_for_forward();
  }

  void after_forward(const std::vector<at::Tensor*>& outputs) override {
    if (!armed()) return;
    variable_list roots;
    for (const at::Tensor* output : outputs) {
      if (output->requires_grad()) roots.push_back(*output);
    }
    if (!ordered_) {
      announce(Intent::Order);
      adopt_order(completion_order(parameters_, roots));
    }
    reducer_->expect_backward(roots);
    if (!options_.find_unused_parameters) return;

    if (outputs.empty()) {
      throw Error("find_unused_parameters sees no tensor in the model's output; a struct lists its own in tensors()");
    }
    if (roots.empty()) return;
    const variable_list routed = Sink::apply(at::TensorList(roots));
    auto next = routed.begin();
    for (at::Tensor* output : outputs) {
      if (output->requires_grad()) *output = *next++;
    }
  }

  bool set_averaging(bool on) override { return std::exchange(averaging_, on); }

  void join(const std::function<void()>& loop, const JoinOptions& options) override {
    if (joining_) throw Error("join() cannot be nested");
    for (const auto& layer : module_.named_modules("", /*include_self=*/false)) {
      if (layer.value()->as<SyncBatchNorm>() != nullptr && layer.value()->is_training()) {
        throw Error("join() cannot stand in for the SyncBatchNorm '" + layer.key() + "'; pass empty batches instead");
      }
    }
    joining_ = options;
    const auto leave = c10::make_scope_exit([&] {
      joining_.reset();
      source_ = group().ranks().front();
      divisor_ = group().size();
    });
    loop();
    if (reducer_) check_last_pass();
    for (Intent others{}; (others = announce(Intent::Done)) != Intent::Done;) {
      others == Intent::Order ? adopt_order({}) : contribute_zeros();
    }
    broadcast_state(module_, source_, group());
  }

 private:
  // The Reducer calls runHook as each bucket fills, and parseHookResult for each when the backward pass ends.
  struct Hook : c10d::CommHookInterface {
    explicit Hook(BucketSynchronizer& synchronizer) : owner(synchronizer) {}

    c10::intrusive_ptr<c10::ivalue::Future> runHook(c10d::GradBucket& bucket) override {
      if (bucket.getIndex() == 0) {
        exchanges.clear();
        owner.announce(Intent::Average);
      }
      exchanges.push_back(owner.start_exchange(bucket.getBuffer()));
      auto ticket = c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get());
      ticket->markCompleted(static_cast<std::int64_t>(bucket.getIndex()));
      return ticket;
    }

    at::Tensor parseHookResult(const c10::IValue& ticket) override {
      const auto index = static_cast<std::size_t>(ticket.toInt());
      at::Tensor average = exchanges.at(index).finish();
      if (index + 1 == exchanges.size()) {
        exchanges.clear();
        owner.share_buffers();
      }
      return average;
    }

    BucketSynchronizer& owner;
    std::vector<GradientExchange> exchanges;
  };

  const Group& group() const { return options_.group; }
  bool armed() const { return reducer_ && averaging_ && c10::GradMode::is_enabled(); }

  void list_parameters() {
    std::unordered_set<const void*> sparse;
    const auto note_sparse = [&](const auto* layer) {
      if (layer != nullptr && layer->options.sparse()) sparse.insert(layer->weight.unsafeGetTensorImpl());
    };
    module_.apply([&](const torch::nn::Module& layer) {
      note_sparse(layer.as<torch::nn::Embedding>());
      note_sparse(layer.as<torch::nn::EmbeddingBag>());
    });
    for (const auto& [name, parameter] : distinct(module_.named_parameters().pairs())) {
      if (!parameter.requires_grad()) continue;
      names_.push_back(name);
      parameters_.push_back(parameter);
      sparse_.push_back(sparse.contains(parameter.unsafeGetTensorImpl()));
    }
  }

  Buckets buckets_in(const std::vector<std::size_t>& order) const {
    const std::size_t first = std::min<std::size_t>(c10d::kDefaultFirstBucketBytes, options_.bucket_bytes);
    return assign_buckets(parameters_, order, sparse_, first, options_.bucket_bytes);
  }

  void adopt_order(const std::vector<std::size_t>& mine) {
    reducer_->regroup(buckets_in(broadcast(mine, source_, group())));
    if (benefits_from_shared_memory(group())) reducer_->move_buckets_to_shared_memory();
    ordered_ = true;
  }

  void check_last_pass() const {
    const std::vector<std::size_t> missing = reducer_->missing();
    if (missing.empty()) return;
    constexpr std::size_t most_names = 10;
    std::string names;
    for (std::size_t index = 0; index < std::min(missing.size(), most_names); ++index) {
      names += c10::str(index == 0 ? "'" : ", '", names_[missing[index]], "'");
    }
    if (missing.size() > most_names) names += c10::str(" and ", missing.size() - most_names, " more");
    throw Error(c10::str("the last backward pass on rank ", get_rank(), " gave no gradient to ", names,
                         ", so nothing was averaged; set find_unused_parameters, or freeze them before wrapping"));
  }

  GradientExchange start_exchange(const at::Tensor& bucket) const {
    return {bucket, static_cast<double>(divisor_), Op::Sum, options_.compression, group()};
  }

  // Python does this before the next forward pass, which hangs an evaluation in which some rank has no batch.
  void share_buffers() const {
    if (options_.broadcast_buffers) broadcast_fused(buffers_, source_, group());
  }

  // Returns what the ranks that are not done intend, and makes the first of them the source of buffers.
  Intent announce(Intent mine) {
    if (!joining_) return mine;
    const std::vector<int> intents = all_gather(static_cast<int>(mine), group());
    const auto busy = [](int intent) { return intent != static_cast<int>(Intent::Done); };
    const auto first = std::ranges::find_if(intents, busy);
    if (first == intents.end()) return Intent::Done;
    source_ = group().ranks()[first - intents.begin()];
    if (!joining_->divide_by_initial_world_size) divisor_ = std::ranges::count_if(intents, busy);
    return static_cast<Intent>(*first);
  }

  // Makes the calls of one averaged backward pass.
  void contribute_zeros() const {
    std::vector<GradientExchange> exchanges;
    for (const c10d::GradBucket& bucket : reducer_->get_grad_buckets(/*return_zero_tensors=*/false)) {
      const at::Tensor& buffer = bucket.getBuffer();
      const bool dense = buffer.defined() && !buffer.is_sparse();
      exchanges.push_back(
          start_exchange(dense ? at::zeros_like(buffer) : empty_sparse_gradient(bucket.getParameters()[0])));
    }
    c10::intrusive_ptr<c10d::Work> usage;
    if (options_.find_unused_parameters) {
      std::vector<at::Tensor> none{at::zeros_like(reducer_->get_local_used_map_on_device())};
      usage = process_group(group())->allreduce(none);
    }
    for (const GradientExchange& exchange : exchanges) exchange.finish();
    share_buffers();
    if (usage) usage->wait();
  }

  const torch::nn::Module& module_;
  DdpOptions options_;
  int source_;
  std::int64_t divisor_;
  std::vector<at::Tensor> buffers_;
  // These three list the trainable parameters alike.
  std::vector<std::string> names_;
  std::vector<at::Tensor> parameters_;
  std::vector<bool> sparse_;
  bool averaging_ = true;
  bool ordered_ = false;
  std::optional<JoinOptions> joining_;
  // Null if nothing is trainable.
  std::unique_ptr<Reducer> reducer_;
};

}  // namespace

std::shared_ptr<Synchronizer> make_synchronizer(const torch::nn::Module& module, const DdpOptions& options) {
  if (!options.group.is_member() || options.group.size() == 1) return nullptr;
  return std::make_shared<BucketSynchronizer>(module, options);
}

}  // namespace idist::detail
