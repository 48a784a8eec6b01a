#include "runtime/backends/cpu/backend.hpp"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <unistd.h>

#include <idist/error.hpp>
#include <idist/shared_memory.hpp>

#include "runtime/backends/c10d_calls.hpp"
#include "runtime/backends/cpu/engine.hpp"
#include "runtime/backends/cpu/message_work.hpp"
#include "runtime/backends/cpu/neighbours.hpp"
#include "runtime/backends/cpu/profiler_title.hpp"
#include "runtime/backends/cpu/shm/failures.hpp"
#include "runtime/backends/cpu/tensor_steps.hpp"

namespace idist::detail::shm {
namespace {

using c10d::OpType;

class QueuedWork final : public FutureWork {
 public:
  QueuedWork(OpType type, Tensors outputs, std::shared_ptr<Engine> engine)
      : FutureWork(type, std::move(outputs), profiler_title(type)), engine_(std::move(engine)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout == kNoTimeout) engine_->help(ticket);
    return Work::wait(timeout);
  }

  std::uint64_t ticket = 0;

 private:
  std::shared_ptr<Engine> engine_;
};

bool are_dense(const Tensors& tensors) {
  return std::ranges::all_of(tensors,
                             [](const at::Tensor& one) { return one.layout() == at::kStrided && !one.is_quantized(); });
}

void require_cpu(const Tensors& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_cpu())
      throw Error("the shm backend takes CPU tensors, but was given one on " + tensor.device().str());
  }
}

Error no_such_peer(int peer) {
  return Error(c10::str("a message needs another rank of this process group, which ", peer, " is not"));
}

void set_timeout_if_possible(auto& backend, std::chrono::milliseconds timeout) {
  if constexpr (requires { backend.setTimeout(timeout); }) backend.setTimeout(timeout);
}

c10::intrusive_ptr<c10d::Backend::Options> options_if_any(auto& backend) {
  if constexpr (requires { backend.getBackendOptions(); }) return backend.getBackendOptions();
  return nullptr;
}

// LLVM's OpenMP, which conda's LibTorch uses, keeps a file in /dev/shm that a killed process would leave behind. It
// serves only to find a second copy of OpenMP as that starts, and by now LibTorch's libraries are loaded.
void remove_openmp_file() {
  at::get_num_threads();  // Starts OpenMP, if nothing has yet.
  ::unlink(c10::str("/dev/shm/__KMP_REGISTERED_LIB_", ::getpid(), "_", ::getuid()).c_str());
}

// What the backend shares with the short-lived copies that start_as() makes of it.
struct GroupState {
  ~GroupState() {
    engine->close();
    close_mailbox();
  }
  void close_mailbox() const {
    mailbox->close(std::make_exception_ptr(std::runtime_error("the group has been shut down")));
  }

  std::shared_ptr<Engine> engine;
  std::shared_ptr<Mailbox> mailbox;
  std::shared_ptr<c10d::Backend> gloo;
  std::vector<int> ranks;
  std::atomic<std::uint64_t> started = 0;  // with messages, as Gloo counts
  // Tasks hold it, and the last of them must not destroy the group on the engine's own thread.
  std::shared_ptr<RecentCalls> recent = std::make_shared<RecentCalls>();
};

class ShmBackend final : public c10d::Backend, public DirectPath {
 public:
  // With a `call`, the members compare that, and not what the arguments of a method say.
  explicit ShmBackend(std::shared_ptr<GroupState> group, const Call* call = nullptr)
      : Backend(group->gloo->getRank(), group->gloo->getSize()), group_(std::move(group)), call_(call) {}

  bool reduces(c10::ScalarType dtype, Op op) const override { return engine_.reduces(dtype, op); }
  void run(WaitObserver& observer, Steps steps) override { engine_.run(&observer, steps); }
  WorkPointer post(std::function<void(HostCollectives&)> steps) override {
    return start(OpType::UNKNOWN, {}, {}, c10d::BarrierOptions(),
                 [steps = std::move(steps)](auto& hierarchy, const Call&) { steps(hierarchy); });
  }
  WorkPointer start_as(const Call& call, Start start) override {
    ShmBackend named(group_, &call);
    return start(named);
  }

  void transfer(WaitObserver& observer, Message& message) override {
    group_->mailbox->transfer(message, {engine_.timeout(), &observer});
  }
  WorkPointer post(const Message& message, const Tensors& tensors) override {
    return MessageWork::post(group_->mailbox, message, tensors, engine_.timeout());
  }

  const GroupState& group() const { return *group_; }

  const std::string getBackendName() const override { return capabilities.name; }
  std::uint64_t getSequenceNumberForGroup() override { return group_->started; }
  void abort() override {
    engine_.abort();
    group_->close_mailbox();
  }
#ifdef __clang__
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Winconsistent-missing-override"
#endif
  // NOLINTBEGIN(modernize-use-override): older versions of LibTorch lack these
  c10::intrusive_ptr<Options> getBackendOptions() { return options_if_any(gloo_); }
  void setTimeout(std::chrono::milliseconds timeout) {
    engine_.set_timeout(timeout);
    set_timeout_if_possible(gloo_, timeout);
  }
  // NOLINTEND(modernize-use-override)
#ifdef __clang__
#pragma clang diagnostic pop
#endif
  bool supportsTensorAlloc(c10::DeviceIndex index) override { return index < 0; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    return shared_empty({size}, options.dtype().toScalarType());
  }

  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const Call call = call_for(Verb::AllReduce, tensors, options);
    if (tensors.size() == 1 && tensors[0].is_sparse() && from_c10d(options.reduceOp) == Op::Sum) {
      return start(OpType::ALLREDUCE, call, tensors, options, sparse_sum_steps(tensors[0], size_));
    }
    const std::optional<Form> form = form_for(tensors, options.reduceOp);
    if (!form) return delegate(OpType::ALLREDUCE, call, tensors, &Backend::allreduce, options, tensors);
    return start(OpType::ALLREDUCE, call, tensors, options, all_reduce_steps(tensors, *form));
  }

  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const Call call = call_for(Verb::Reduce, tensors, options);
    const std::optional<Form> form = form_for(tensors, options.reduceOp);
    if (!form) return delegate(OpType::REDUCE, call, tensors, &Backend::reduce, options, tensors);
    return start(OpType::REDUCE, call, tensors, options,
                 reduce_steps(tensors[0], *form, root_of(options, size_), rank_));
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const Call call = call_for(Verb::Broadcast, tensors, options);
    if (tensors.size() != 1 || !are_dense(tensors)) {
      return delegate(OpType::BROADCAST, call, tensors, &Backend::broadcast, options, tensors);
    }
    return start(OpType::BROADCAST, call, tensors, options,
                 broadcast_steps(tensors[0], root_of(options, size_), rank_));
  }

  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    const Call call = call_for(Verb::AllGather, outputs.at(0), options);
    if (outputs.size() != 1 || !are_shares(inputs, outputs.front())) {
      return delegate(OpType::ALLGATHER, call, outputs.front(), &Backend::allgather, options, outputs, inputs);
    }
    return start(OpType::ALLGATHER, call, outputs.front(), options, all_gather_steps(outputs.front(), inputs.front()));
  }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPointer allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) override {
    require_wholes(outputs, inputs, "all_gather");
    return start(OpType::_ALLGATHER_BASE, call_for(Verb::AllGatherInto, inputs, options), outputs, options,
                 all_gather_into_steps(outputs, inputs));
  }

  WorkPointer reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                             const c10d::ReduceScatterOptions& options) override {
    if (inputs.size() != 1 || !are_shares(outputs, inputs.front())) {
      const Call call = call_for(Verb::ReduceScatter, inputs.at(0), options);
      return delegate(OpType::REDUCE_SCATTER, call, outputs, &Backend::reduce_scatter, options, outputs, inputs);
    }
    Tensors rows;
    for (const at::Tensor& input : inputs.front()) rows.push_back(input.detach().reshape({-1}));
    Tensors wholes{at::cat(rows)};
    return reduce_scatter_tensor_coalesced(outputs, wholes, options);
  }

  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return reduce_scatter_tensor_coalesced(outputs, inputs, options);
  }

  WorkPointer reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& options) override {
    require_wholes(inputs, outputs, "reduce_scatter");
    const Call call = call_for(Verb::ReduceScatter, inputs, options);
    std::vector<Form> forms;
    for (const at::Tensor& input : inputs) {
      const std::optional<Form> form = form_for({input}, options.reduceOp);
      if (!form) {
        return delegate(OpType::_REDUCE_SCATTER_BASE, call, outputs, &Backend::reduce_scatter_tensor_coalesced, options,
                        outputs, inputs);
      }
      forms.push_back(*form);
    }
    return start(OpType::_REDUCE_SCATTER_BASE, call, outputs, options, reduce_scatter_steps(outputs, inputs, forms));
  }

  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    return start(OpType::BARRIER, {.verb = Verb::Barrier}, {}, options,
                 [](auto& hierarchy, const Call& named) { hierarchy.barrier(named); });
  }

  WorkPointer allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    const Call call = call_for(Verb::AllReduce, tensors, options);
    const std::optional<Form> form = form_for({tensors.at(0)}, options.reduceOp);
    const auto is_alike = [&](const at::Tensor& tensor) { return tensor.dtype() == tensors[0].dtype(); };
    if (!form || !are_dense(tensors) || !std::ranges::all_of(tensors, is_alike)) {
      return delegate(OpType::ALLREDUCE_COALESCED, call, tensors, &Backend::allreduce_coalesced, options, tensors);
    }
    return start(OpType::ALLREDUCE_COALESCED, call, tensors, options, all_reduce_steps(tensors, *form));
  }
  WorkPointer allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }
  WorkPointer allgather_coalesced(std::vector<Tensors>& outputs, Tensors& inputs,
                                  const c10d::AllgatherOptions& options) override {
    return delegate(OpType::ALLGATHER_COALESCED, call_for(Verb::AllGather, inputs, options), {},
                    &Backend::allgather_coalesced, options, outputs, inputs);
  }
  WorkPointer gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    const auto [own, all] = with_root(inputs, outputs, options, "gather");
    const Tensors results = options.rootRank == rank_ ? all : Tensors();
    return start(OpType::GATHER, call_for(Verb::Gather, inputs, options), results, options, exchange_steps(own, all));
  }
  WorkPointer scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    const auto [own, all] = with_root(outputs, inputs, options, "scatter");
    return start(OpType::SCATTER, call_for(Verb::Scatter, outputs, options), outputs, options,
                 exchange_steps(all, own));
  }
  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_counts,
                            std::vector<std::int64_t>& input_counts, const c10d::AllToAllOptions& options) override {
    return start(OpType::ALLTOALL_BASE, call_for(Verb::AllToAll, {input}, options), {output}, options,
                 all_to_all_steps(cut(input, input_counts), cut(output, output_counts)));
  }
  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return start(OpType::ALLTOALL, call_for(Verb::AllToAll, inputs, options), outputs, options,
                 all_to_all_steps(inputs, outputs));
  }

  // Gloo numbers its collectives, so this one too must wait its turn.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waits_for_all) override {
    engine_.run(nullptr, [&](auto&) { gloo_.monitoredBarrier(options, waits_for_all); });
  }

  WorkPointer send(Tensors& tensors, int peer, int tag) override {
    if (peer < 0) throw no_such_peer(peer);
    const at::Tensor buffer = begin_message(tensors, peer);
    return post({{peer, tag, 0, buffer.nbytes()}, const_cast<void*>(buffer.const_data_ptr())}, {buffer});
  }
  // As on Gloo, the tensor may be larger than the message.
  WorkPointer recv(Tensors& tensors, int peer, int tag) override {
    const at::Tensor buffer = begin_message(tensors, peer);
    const auto place = [buffer, own = group_->ranks[rank_], &ranks = group_->ranks](const Envelope& sent) {
      if (sent.bytes > buffer.nbytes()) throw wrong_size(ranks[sent.peer], sent.bytes, own, buffer.nbytes());
      return buffer.data_ptr();
    };
    const auto finish = [tensor = tensors[0], buffer] {
      const at::AutoDispatchBelowADInplaceOrView unseen;
      put_back(tensor, buffer);
    };
    return MessageWork::post(group_->mailbox, {.envelope = {peer, tag}, .place = place}, tensors, engine_.timeout(),
                             finish);
  }
  WorkPointer recvAnysource(Tensors& tensors, int tag) override { return recv(tensors, Envelope::anyone, tag); }

 private:
  // Returns the memory that it uses.
  at::Tensor begin_message(const Tensors& tensors, int peer) {
    require_cpu(tensors);
    if (tensors.size() != 1 || !are_dense(tensors)) throw Error("a message takes one dense tensor");
    if (peer < Envelope::anyone || peer >= size_ || peer == rank_ || size_ == 1) throw no_such_peer(peer);
    ++group_->started;
    const at::AutoDispatchBelowADInplaceOrView unseen;
    return plain(tensors[0]);
  }

  // For gather and scatter, by member: the tensor that each has, at the root's place, and those that the root has.
  std::pair<Tensors, Tensors> with_root(const Tensors& own, const std::vector<Tensors>& lists, const auto& options,
                                        const char* name) const {
    const int root = root_of(options, size_);
    require_cpu(own);
    if (own.size() != 1 || !are_dense(own) || (root == rank_ && (lists.size() != 1 || !are_shares(own, lists[0])))) {
      throw Error(c10::str(name, " needs a dense tensor on each rank, and a list of ", size_, " like it on the root"));
    }
    Tensors single(size_);
    single[root] = own[0];
    return {single, root == rank_ ? lists[0] : Tensors(size_)};
  }

  // Along axis 0. No counts mean equal shares.
  Tensors cut(const at::Tensor& whole, std::vector<std::int64_t> counts) const {
    const std::int64_t rows = whole.dim() > 0 ? whole.size(0) : -1;
    if (counts.empty()) counts.assign(size_, rows / size_);
    if (std::ssize(counts) != size_ || std::reduce(counts.begin(), counts.end()) != rows) {
      throw Error(c10::str("all_to_all cannot cut a tensor of shape ", whole.sizes(), " among ", size_,
                           " ranks into shares of ", c10::IntArrayRef(counts), " rows"));
    }
    return whole.detach().split_with_sizes(counts);
  }

  TensorSteps all_to_all_steps(const Tensors& inputs, const Tensors& outputs) const {
    require_cpu(inputs);
    const auto are_fit = [&](const Tensors& shares) {
      const auto is_alike = [&](const at::Tensor& share) { return share.dtype() == inputs[0].dtype(); };
      return std::ssize(shares) == size_ && are_dense(shares) && std::ranges::all_of(shares, is_alike);
    };
    if (!are_fit(inputs) || !are_fit(outputs)) {
      throw Error(c10::str("all_to_all needs ", size_, " dense inputs and as many outputs, all of one dtype"));
    }
    if (const int own = group_->ranks[rank_]; inputs[rank_].nbytes() != outputs[rank_].nbytes()) {
      throw wrong_size(own, inputs[rank_].nbytes(), own, outputs[rank_].nbytes());
    }
    return exchange_steps(inputs, outputs);
  }

  // Nothing for a reduction that is left to Gloo.
  std::optional<Form> form_for(const Tensors& tensors, const c10d::ReduceOp& asked) const {
    const std::optional<Op> op = from_c10d(asked);
    if (!op || tensors.size() != 1 || !are_dense(tensors)) return std::nullopt;
    const at::ScalarType dtype = tensors.front().scalar_type();
    if (engine_.reduces(dtype, *op)) return Form{dtype, *op};
    if (c10::isReducedFloatingType(dtype) && engine_.reduces(at::kFloat, *op)) return Form{at::kFloat, *op};
    if (op == Op::Average && c10::isIntegralType(dtype, /*includeBool=*/false)) return Form{at::kLong, Op::Sum, size_};
    return std::nullopt;
  }

  Call call_for(Verb verb, const Tensors& tensors, const auto& options) const {
    if constexpr (requires { options.rootRank; }) root_of(options, size_);
    return call_on(verb, tensors, options, group_->ranks);
  }

  // Whether `shares` has, for each member, a tensor like the only one of `own`.
  bool are_shares(const Tensors& own, const Tensors& shares) const {
    const auto is_alike = [&](const at::Tensor& share) {
      return share.is_cpu() && share.dtype() == own.front().dtype() && share.numel() == own.front().numel();
    };
    require_cpu(own);
    return own.size() == 1 && std::ssize(shares) == size_ && are_dense(own) && are_dense(shares) &&
           std::ranges::all_of(shares, is_alike);
  }

  void require_wholes(const Tensors& wholes, const Tensors& shares, const std::string& name) const {
    require_cpu(wholes);
    require_cpu(shares);
    const auto fit = [&](const at::Tensor& whole, const at::Tensor& share) {
      return whole.dtype() == share.dtype() && whole.numel() == share.numel() * size_;
    };
    if (!are_dense(wholes) || !are_dense(shares) || !std::ranges::equal(wholes, shares, fit)) {
      throw Error(c10::str(name, " needs dense tensors of one dtype, the whole ", size_, " times as large as a share"));
    }
  }

  WorkPointer start(OpType type, const Call& call, const Tensors& outputs, const auto& options, TensorSteps steps) {
    require_cpu(outputs);
    ++group_->started;
    group_->recent->begin(call_ ? *call_ : call);
    auto work = c10::make_intrusive<QueuedWork>(type, outputs, group_->engine);
    auto task = [steps = std::move(steps), named = call_ ? *call_ : call,
                 timeout = options.timeout](HierarchicalCollectives& hierarchy) {
      // Autograd does not follow collectives, and this thread may lack the caller's inference mode.
      const at::AutoDispatchBelowADInplaceOrView unseen;
      if (timeout != c10d::kUnsetTimeout) hierarchy.wait_policy.timeout = timeout;
      steps(hierarchy, named);
    };
    if (options.asyncOp) {
      work->ticket = engine_.post(std::move(task), [work, recent = group_->recent](const std::exception_ptr& error) {
        recent->end();
        work->complete(error);
      });
    } else {
      // As from any backend, a failure comes out of the Work.
      std::exception_ptr error;
      try {
        engine_.run(nullptr, task);
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      group_->recent->end();
      work->complete(error);
    }
    return work;
  }

  // Compares the calls, and leaves the rest to Gloo.
  template <class Method, class Settings, class... Arguments>
  WorkPointer delegate(OpType type, const Call& call, const Tensors& outputs, Method method, const Settings& options,
                       const Arguments&... arguments) {
    return start(type, call, outputs, options,
                 [=, &gloo = gloo_, ... copies = arguments](auto& hierarchy, const Call& named) mutable {
                   hierarchy.barrier(named);
                   (gloo.*method)(copies..., options)->wait();
                 });
  }

  std::shared_ptr<GroupState> group_;
  Engine& engine_ = *group_->engine;
  Backend& gloo_ = *group_->gloo;
  const Call* call_;
};

}  // namespace

std::pair<BackendPointer, DirectPath*> connect(const std::shared_ptr<c10d::Backend>& gloo,
                                               const std::vector<int>& ranks, const Network& network,
                                               std::chrono::milliseconds timeout) {
  remove_openmp_file();
  const auto gather = [&](const void* own, void* all, std::size_t bytes) {
    const auto length = static_cast<std::int64_t>(bytes);
    at::Tensor input = at::from_blob(const_cast<void*>(own), {length}, at::kByte);
    at::Tensor output = at::from_blob(all, {length * gloo->getSize()}, at::kByte);
    gloo->_allgather_base(output, input, {.timeout = timeout})->wait();
  };
  auto [node, mesh] = meet_neighbours(ranks, gloo->getRank(), gather, network, timeout);
  const bool may_spin = node->segment().may_spin();
  auto engine =
      std::make_shared<Engine>(std::make_unique<HierarchicalCollectives>(std::move(node), mesh, ranks, timeout));
  const std::shared_ptr<GroupState> group(
      new GroupState{std::move(engine), Mailbox::open(mesh, may_spin), gloo, ranks});
  const auto backend = c10::make_intrusive<ShmBackend>(group);
  return {backend, backend.get()};
}

const RecentCalls& recent_calls(c10d::Backend& backend) { return *dynamic_cast<ShmBackend&>(backend).group().recent; }

std::vector<std::pair<bool, int>> messages_under_way(c10d::Backend& backend) {
  return dynamic_cast<ShmBackend&>(backend).group().mailbox->under_way();
}

}  // namespace idist::detail::shm
