#include "runtime/backends/cpu/backend.hpp"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/cat.h>
#include <unistd.h>

#include <idist/error.hpp>
#include <idist/shared_memory.hpp>

#include "runtime/backends/c10d_calls.hpp"
#include "runtime/backends/cpu/engine.hpp"
#include "runtime/backends/plain.hpp"

namespace idist::detail::shm {
namespace {

using c10d::OpType;

class QueuedWork final : public FutureWork {
 public:
  QueuedWork(OpType type, Tensors outputs, std::shared_ptr<Engine> engine)
      : FutureWork(type, std::move(outputs)), engine_(std::move(engine)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout == kNoTimeout) engine_->help(ticket);
    return Work::wait(timeout);
  }

  std::uint64_t ticket = 0;

 private:
  std::shared_ptr<Engine> engine_;
};

// The tensor itself where it can be, and else a copy.
at::Tensor plain(const at::Tensor& tensor, at::ScalarType dtype) {
  if (is_plain_on_cpu(tensor) && tensor.scalar_type() == dtype) return tensor;
  return tensor.new_empty(tensor.sizes(), dtype).copy_(tensor);
}
at::Tensor plain(const at::Tensor& tensor) { return plain(tensor, tensor.scalar_type()); }

void put_back(const at::Tensor& target, const at::Tensor& buffer) {
  if (!target.is_same(buffer)) target.copy_(buffer);
}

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
  ~GroupState() { engine->close(); }

  std::shared_ptr<Engine> engine;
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

  const RecentCalls& recent() const { return *group_->recent; }

  const std::string getBackendName() const override { return capabilities.name; }
  std::uint64_t getSequenceNumberForGroup() override { return group_->started; }
  void abort() override { engine_.abort(); }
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
    const std::optional<Form> form = form_for(tensors, options.reduceOp);
    if (!form) return delegate(OpType::ALLREDUCE, call, tensors, &Backend::allreduce, options, tensors);
    return start(OpType::ALLREDUCE, call, tensors, options, reduction(tensors.front(), *form, true));
  }

  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    const Call call = call_for(Verb::Reduce, tensors, options);
    const std::optional<Form> form = form_for(tensors, options.reduceOp);
    if (!form) return delegate(OpType::REDUCE, call, tensors, &Backend::reduce, options, tensors);
    return start(OpType::REDUCE, call, tensors, options, reduction(tensors.front(), *form, options.rootRank == rank_));
  }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const Call call = call_for(Verb::Broadcast, tensors, options);
    if (tensors.size() != 1 || !are_dense(tensors)) {
      return delegate(OpType::BROADCAST, call, tensors, &Backend::broadcast, options, tensors);
    }
    const auto steps = [tensor = tensors.front(), root = static_cast<int>(options.rootRank), rank = rank_](
                           auto& hierarchy, const Call& named) {
      const at::Tensor buffer = plain(tensor);
      hierarchy.broadcast(named, buffer.data_ptr(), buffer.nbytes(), root);
      if (rank != root) put_back(tensor, buffer);
    };
    return start(OpType::BROADCAST, call, tensors, options, steps);
  }

  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    const Call call = call_for(Verb::AllGather, outputs.at(0), options);
    if (outputs.size() != 1 || !are_shares(inputs, outputs.front())) {
      return delegate(OpType::ALLGATHER, call, outputs.front(), &Backend::allgather, options, outputs, inputs);
    }
    const auto steps = [parts = outputs.front(), input = inputs.front()](auto& hierarchy, const Call& named) {
      const at::Tensor all = input.new_empty({std::ssize(parts), input.numel()});
      hierarchy.all_gather(named, plain(input).const_data_ptr(), all.data_ptr(), input.nbytes());
      for (std::int64_t member = 0; member < std::ssize(parts); ++member) {
        parts[member].copy_(all[member].view(parts[member].sizes()));
      }
    };
    return start(OpType::ALLGATHER, call, outputs.front(), options, steps);
  }

  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    Tensors outputs{output};
    Tensors inputs{input};
    return allgather_into_tensor_coalesced(outputs, inputs, options);
  }

  WorkPointer allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) override {
    require_wholes(outputs, inputs, "all_gather");
    const auto steps = [outputs, inputs](auto& hierarchy, const Call& named) {
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        const at::Tensor buffer = plain(outputs[i]);
        hierarchy.all_gather(named, plain(inputs[i]).const_data_ptr(), buffer.data_ptr(), inputs[i].nbytes());
        put_back(outputs[i], buffer);
      }
    };
    return start(OpType::_ALLGATHER_BASE, call_for(Verb::AllGatherInto, inputs, options), outputs, options, steps);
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
    const auto steps = [outputs, inputs, forms](auto& hierarchy, const Call& named) {
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        const auto [dtype, op] = forms[i];
        const at::Tensor buffer = plain(outputs[i], dtype);
        hierarchy.reduce_scatter(
            named, {plain(inputs[i], dtype).const_data_ptr(), buffer.data_ptr(), buffer.nbytes(), dtype, op});
        put_back(outputs[i], buffer);
      }
    };
    return start(OpType::_REDUCE_SCATTER_BASE, call, outputs, options, steps);
  }

  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    return start(OpType::BARRIER, {.verb = Verb::Barrier}, {}, options,
                 [](auto& hierarchy, const Call& named) { hierarchy.barrier(named); });
  }

  WorkPointer allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    const Call call = call_for(Verb::AllReduce, tensors, options);
    return delegate(OpType::ALLREDUCE_COALESCED, call, tensors, &Backend::allreduce_coalesced, options, tensors);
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
    const Tensors results = outputs.empty() ? Tensors() : outputs.front();
    return delegate(OpType::GATHER, call_for(Verb::Gather, inputs, options), results, &Backend::gather, options,
                    outputs, inputs);
  }
  WorkPointer scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    return delegate(OpType::SCATTER, call_for(Verb::Scatter, outputs, options), outputs, &Backend::scatter, options,
                    outputs, inputs);
  }
  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_counts,
                            std::vector<std::int64_t>& input_counts, const c10d::AllToAllOptions& options) override {
    const Call call = call_for(Verb::AllToAll, {input}, options);
    return delegate(OpType::ALLTOALL_BASE, call, {output}, &Backend::alltoall_base, options, output, input,
                    output_counts, input_counts);
  }
  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return delegate(OpType::ALLTOALL, call_for(Verb::AllToAll, inputs, options), outputs, &Backend::alltoall, options,
                    outputs, inputs);
  }

  // Gloo numbers its collectives, so this one too must wait its turn.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waits_for_all) override {
    engine_.run(nullptr, [&](auto& hierarchy) { hierarchy.gloo().monitoredBarrier(options, waits_for_all); });
  }
  WorkPointer send(Tensors& tensors, int peer, int tag) override { return message().send(tensors, peer, tag); }
  WorkPointer recv(Tensors& tensors, int peer, int tag) override { return message().recv(tensors, peer, tag); }
  WorkPointer recvAnysource(Tensors& tensors, int tag) override { return message().recvAnysource(tensors, tag); }

 private:
  using NamedSteps = std::function<void(HierarchicalCollectives&, const Call&)>;

  // In which dtype a reduction is done.
  struct Form {
    at::ScalarType dtype;
    Op op;
  };

  Backend& message() {
    ++group_->started;
    return gloo_;
  }

  // Nothing for a reduction that is left to Gloo.
  std::optional<Form> form_for(const Tensors& tensors, const c10d::ReduceOp& asked) const {
    const std::optional<Op> op = from_c10d(asked);
    if (!op || tensors.size() != 1 || !are_dense(tensors)) return std::nullopt;
    const at::ScalarType dtype = tensors.front().scalar_type();
    if (engine_.reduces(dtype, *op)) return Form{dtype, *op};
    if (c10::isReducedFloatingType(dtype) && engine_.reduces(at::kFloat, *op)) return Form{at::kFloat, *op};
    return std::nullopt;
  }

  static NamedSteps reduction(const at::Tensor& tensor, Form form, bool gets_result) {
    return [=](auto& hierarchy, const Call& named) {
      const at::Tensor buffer = plain(tensor, form.dtype);
      hierarchy.all_reduce(named, {buffer.const_data_ptr(), gets_result ? buffer.data_ptr() : nullptr, buffer.nbytes(),
                                   form.dtype, form.op});
      if (gets_result) put_back(tensor, buffer);
    };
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

  WorkPointer start(OpType type, const Call& call, const Tensors& outputs, const auto& options, NamedSteps steps) {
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
    return start(type, call, outputs, options, [=, ... copies = arguments](auto& hierarchy, const Call& named) mutable {
      hierarchy.barrier(named);
      (hierarchy.gloo().*method)(copies..., options)->wait();
    });
  }

  std::shared_ptr<GroupState> group_;
  Engine& engine_ = *group_->engine;
  Backend& gloo_ = *group_->gloo;
  const Call* call_;
};

}  // namespace

std::pair<BackendPointer, DirectPath*> connect(const std::shared_ptr<c10d::Backend>& gloo,
                                               const std::vector<int>& ranks, const ConnectLeaders& connect_leaders,
                                               std::chrono::milliseconds timeout) {
  remove_openmp_file();
  auto hierarchy = std::make_unique<HierarchicalCollectives>(gloo, ranks, gloo->getRank(), connect_leaders, timeout);
  const std::shared_ptr<GroupState> group(new GroupState{std::make_shared<Engine>(std::move(hierarchy)), gloo, ranks});
  const auto backend = c10::make_intrusive<ShmBackend>(group);
  return {backend, backend.get()};
}

const RecentCalls& recent_calls(c10d::Backend& backend) { return dynamic_cast<ShmBackend&>(backend).recent(); }

}  // namespace idist::detail::shm
