// Where c10d::ProcessGroup meets the context. The one handed out forwards every call through the group's
// communicator, so that DDP's collectives are recorded like any others, and their failures say what failed.
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "runtime/backends/c10d_calls.hpp"
#include "runtime/bootstrap/job.hpp"
#include "runtime/collectives/communicator.hpp"
#include "runtime/supervision/progress.hpp"

namespace idist {
namespace detail {
namespace {

using c10::ivalue::Future;

class RecordedWork final : public c10d::Work {
 public:
  RecordedWork(std::shared_ptr<Communicator> group, const CallRecord& record, WorkPointer inner)
      : Work(-1, inner->retrieveOpType()), group_(std::move(group)), record_(record), inner_(std::move(inner)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    try {
      const PublishedWait published(group_.get(), record_);
      return inner_->wait(timeout);
    } catch (const std::exception&) {
      group_->fail(record_, std::current_exception());
    }
  }

  c10::intrusive_ptr<Future> getFuture() override {
    const auto inner = inner_->getFuture();
    // Nothing tells when the caller, such as DDP's Reducer, starts to wait for a future. So it waits from now on.
    const auto published = std::make_shared<PublishedWait>(group_.get(), record_);
    // The backend's thread runs this, and must not become the last owner of its own backend.
    const auto explain = [group = std::weak_ptr(group_), record = record_, published](Future& done) {
      published->end();
      if (const auto alive = done.hasError() ? group.lock() : nullptr) alive->fail(record, done.exception_ptr());
      return done.value();
    };
    return inner->then(explain, inner->elementType());
  }

  bool isCompleted() override { return inner_->isCompleted(); }
  bool isSuccess() const override { return inner_->isSuccess(); }
  std::exception_ptr exception() const override { return inner_->exception(); }
  int sourceRank() const override { return inner_->sourceRank(); }
  Tensors result() override { return inner_->result(); }
  void synchronize() override { inner_->synchronize(); }
  void abort() override { inner_->abort(); }

 private:
  std::shared_ptr<Communicator> group_;
  CallRecord record_;
  WorkPointer inner_;
};

class RecordingBackend final : public c10d::Backend {
 public:
  RecordingBackend(const std::shared_ptr<Communicator>& group, bool on_device)
      : Backend(group->rank(), group->size()),
        group_(group),
        on_device_(on_device),
        name_(group->channel(on_device).capabilities().name) {}

  const std::string getBackendName() const override { return name_; }
  std::uint64_t getSequenceNumberForGroup() override { return inner().getSequenceNumberForGroup(); }
  void abort() override { inner().abort(); }

  WorkPointer broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return forward(call(Verb::Broadcast, tensors, options), &Backend::broadcast, tensors, options);
  }
  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return forward(call(Verb::AllReduce, tensors, options), &Backend::allreduce, tensors, options);
  }
  WorkPointer allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return forward(call(Verb::AllReduce, tensors, options), &Backend::allreduce_sparse, tensors, options);
  }
  WorkPointer allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return forward(call(Verb::AllReduce, tensors, options), &Backend::allreduce_coalesced, tensors, options);
  }
  WorkPointer reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return forward(call(Verb::Reduce, tensors, options), &Backend::reduce, tensors, options);
  }
  WorkPointer allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                        const c10d::AllgatherOptions& options) override {
    return forward(call(Verb::AllGather, outputs.at(0), options), &Backend::allgather, outputs, inputs, options);
  }
  WorkPointer _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    return forward(call(Verb::AllGatherInto, {input}, options), &Backend::_allgather_base, output, input, options);
  }
  WorkPointer allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) override {
    return forward(call(Verb::AllGatherInto, inputs, options), &Backend::allgather_into_tensor_coalesced, outputs,
                   inputs, options);
  }
  WorkPointer gather(std::vector<Tensors>& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return forward(call(Verb::Gather, inputs, options), &Backend::gather, outputs, inputs, options);
  }
  WorkPointer scatter(Tensors& outputs, std::vector<Tensors>& inputs, const c10d::ScatterOptions& options) override {
    return forward(call(Verb::Scatter, outputs, options), &Backend::scatter, outputs, inputs, options);
  }
  WorkPointer reduce_scatter(Tensors& outputs, std::vector<Tensors>& inputs,
                             const c10d::ReduceScatterOptions& options) override {
    return forward(call(Verb::ReduceScatter, inputs.at(0), options), &Backend::reduce_scatter, outputs, inputs,
                   options);
  }
  WorkPointer _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                   const c10d::ReduceScatterOptions& options) override {
    return forward(call(Verb::ReduceScatter, {input}, options), &Backend::_reduce_scatter_base, output, input, options);
  }
  WorkPointer reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                              const c10d::ReduceScatterOptions& options) override {
    return forward(call(Verb::ReduceScatter, inputs, options), &Backend::reduce_scatter_tensor_coalesced, outputs,
                   inputs, options);
  }
  WorkPointer alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<std::int64_t>& output_counts,
                            std::vector<std::int64_t>& input_counts, const c10d::AllToAllOptions& options) override {
    return forward(call(Verb::AllToAll, {input}, options), &Backend::alltoall_base, output, input, output_counts,
                   input_counts, options);
  }
  WorkPointer alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return forward(call(Verb::AllToAll, inputs, options), &Backend::alltoall, outputs, inputs, options);
  }
  WorkPointer barrier(const c10d::BarrierOptions& options) override {
    return forward({.verb = Verb::Barrier}, &Backend::barrier, options);
  }
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waits_for_all) override {
    inner().monitoredBarrier(options, waits_for_all);
  }
  WorkPointer send(Tensors& tensors, int peer, int tag) override {
    return forward(call(Verb::Send, tensors, Peer{peer}), &Backend::send, tensors, peer, tag);
  }
  WorkPointer recv(Tensors& tensors, int peer, int tag) override {
    return forward(call(Verb::Recv, tensors, Peer{peer}), &Backend::recv, tensors, peer, tag);
  }
  WorkPointer recvAnysource(Tensors& tensors, int tag) override {
    return forward(call(Verb::Recv, tensors, Peer{Call::none}), &Backend::recvAnysource, tensors, tag);
  }

 private:
  // A Call has the peer of a message in the place of a root.
  struct Peer {
    int rootRank;
  };

  c10d::Backend& inner() const { return *group_->channel(on_device_).backend(); }

  Call call(Verb verb, const Tensors& tensors, const auto& options) const {
    return call_on(verb, tensors, options, group_->ranks(), on_device_);
  }

  template <class Method, class... Arguments>
  WorkPointer forward(const Call& call, Method method, Arguments&... arguments) {
    c10d::Backend& backend = inner();
    const CallRecord record = call.is_message() ? CallRecord{call} : group_->enter(call);
    WorkPointer work = (backend.*method)(arguments...);
    // NCCL returns none for a call that ran on the caller's own stream.
    if (!work) return work;
    return c10::make_intrusive<RecordedWork>(group_, record, std::move(work));
  }

  std::shared_ptr<Communicator> group_;
  bool on_device_;
  std::string name_;
};

// LibTorch 2.8 has no ProcessGroup::getStore().
struct StoreOf : c10d::ProcessGroup {
  static c10::intrusive_ptr<c10d::Store> group(const ProcessGroup& group) { return group.*&StoreOf::store_; }
};

c10::intrusive_ptr<c10d::ProcessGroup> make_process_group(const std::shared_ptr<Communicator>& group) {
  auto made = c10::make_intrusive<c10d::ProcessGroup>(
      c10::intrusive_ptr<c10d::Store>::reclaim_copy(group->channels().store.get()), group->rank(), group->size());
  const auto serve = [&](c10::DeviceType device, bool on_device) {
    const auto type = c10d::ProcessGroup::strToBackendType(group->channel(on_device).capabilities().name);
    made->setBackend(device, type, c10::make_intrusive<RecordingBackend>(group, on_device));
    made->setDefaultBackend(type);
  };
  serve(c10::kCPU, false);
  if (const Channel& channel = group->channels().device) {
    serve(channel.memory.type(), true);
  } else if (const auto staged = group->host().capabilities().staged_device) {
    serve(*staged, false);
  }
  return made;
}

}  // namespace
}  // namespace detail

c10::intrusive_ptr<c10d::ProcessGroup> process_group(const Group& group) {
  const auto& members = detail::Access::communicator(group);
  if (members->is_local()) return {};
  if (!members->process_group) members->process_group = detail::to_shared(detail::make_process_group(members));
  return c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(members->process_group.get());
}

void sync(const c10::intrusive_ptr<c10d::ProcessGroup>& process_group) {
  if (!process_group) throw Error("sync was given a null process group");
  detail::Channels channels{.store = detail::to_shared(detail::StoreOf::group(*process_group)), .are_borrowed = true};
  for (const c10::Device device : process_group->getDeviceTypes()) {
    const detail::Channel channel = detail::adopt_channel(process_group->getBackend(device.type()));
    if (device.is_cpu()) channels.host = channel;
    if (!device.is_cpu() && channel.capabilities().device == device.type()) channels.device = channel;
  }
  if (!channels.host && !channels.device) {
    throw Error("sync was given a process group with no backend; call setBackend()");
  }
  detail::adopt_job(process_group->getRank(), process_group->getSize(), std::move(channels));
}

}  // namespace idist
