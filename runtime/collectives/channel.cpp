#include "runtime/collectives/channel.hpp"

#include <future>
#include <idist/messages.hpp>
#include <stop_token>

#include "runtime/backends/c10d_calls.hpp"

namespace idist::detail {
namespace {

// The collective goes on, but its wait ends when either it or interrupt() requests the stop.
Transfer interruptible(const WorkPointer& work) {
  const std::stop_source stop;
  const auto wake = [stop] { std::stop_source(stop).request_stop(); };
  work->getFuture()->addCallback([wake](c10::ivalue::Future&) { wake(); });
  const auto wait = [work, token = stop.get_token()] {
    std::promise<void> woken;
    const std::stop_callback on_stop(token, [&] { woken.set_value(); });
    woken.get_future().wait();
    if (!work->getFuture()->completed()) throw std::runtime_error("interrupted");
    work->wait();
    return 0;
  };
  return {wait, [work] { return work->isCompleted(); }, wake};
}

std::vector<Tensors> on_root(const Tensors& list) {
  return list.empty() ? std::vector<Tensors>() : std::vector<Tensors>(1, list);
}

}  // namespace

Channel::Channel(BackendPointer backend, Capabilities capabilities, DirectPath* direct)
    : backend_(to_shared(std::move(backend))), capabilities_(std::move(capabilities)), direct_(direct) {}

// `peer` is given for a message.
template <class Start>
Transfer Channel::transfer(const Start& start, std::optional<int> peer) const try {
  const WorkPointer work = start();
  if (capabilities_.can_interrupt_waits && !peer) return interruptible(work);
  const auto wait = [work, peer] {
    if (!work->wait()) throw std::runtime_error("interrupted");
    return peer == any_rank ? work->sourceRank() : peer.value_or(0);
  };
  Transfer made{wait, [work] { return work->isCompleted(); }};
  if (capabilities_.can_interrupt_waits) made.interrupt = [work] { work->abort(); };
  return made;
} catch (const std::exception&) {
  return {.wait = [error = std::current_exception()]() -> int { std::rethrow_exception(error); },
          .is_completed = [] { return true; }};
}

template <class Start>
Transfer Channel::collective(const Call& call, const Start& start) const {
  return transfer([&] { return direct_ ? direct_->start_as(call, start) : start(*backend_); });
}

Transfer Channel::all_reduce(const Call& call, const at::Tensor& tensor, Op op) const {
  Tensors tensors{tensor};
  return collective(call, [&](auto& on) { return on.allreduce(tensors, {.reduceOp = to_c10d(op)}); });
}

Transfer Channel::reduce(const Call& call, const at::Tensor& tensor, int root, Op op) const {
  Tensors tensors{tensor};
  return collective(call, [&](auto& on) { return on.reduce(tensors, {.reduceOp = to_c10d(op), .rootRank = root}); });
}

Transfer Channel::reduce_scatter(const Call& call, at::Tensor output, at::Tensor input, Op op) const {
  return collective(call, [&](auto& on) { return on._reduce_scatter_base(output, input, {.reduceOp = to_c10d(op)}); });
}

Transfer Channel::broadcast(const Call& call, const at::Tensor& tensor, int root) const {
  Tensors tensors{tensor};
  return collective(call, [&](auto& on) { return on.broadcast(tensors, {.rootRank = root}); });
}

Transfer Channel::all_gather(const Call& call, at::Tensor output, at::Tensor input) const {
  return collective(call, [&](auto& on) { return on._allgather_base(output, input); });
}

Transfer Channel::gather(const Call& call, const Tensors& outputs, const at::Tensor& input, int root) const {
  Tensors inputs{input};
  auto lists = on_root(outputs);
  return collective(call, [&](auto& on) { return on.gather(lists, inputs, {.rootRank = root}); });
}

Transfer Channel::scatter(const Call& call, const at::Tensor& output, const Tensors& inputs, int root) const {
  Tensors outputs{output};
  auto lists = on_root(inputs);
  return collective(call, [&](auto& on) { return on.scatter(outputs, lists, {.rootRank = root}); });
}

Transfer Channel::all_to_all(const Call& call, at::Tensor output, at::Tensor input,
                             std::vector<std::int64_t> output_counts, std::vector<std::int64_t> input_counts) const {
  return collective(call, [&](auto& on) { return on.alltoall_base(output, input, output_counts, input_counts); });
}

Transfer Channel::barrier() const {
  c10d::BarrierOptions options{.device = memory};
  if (on_device()) options.device_ids = {memory.index()};
  return transfer([&] { return backend_->barrier(options); });
}

Transfer Channel::send(const at::Tensor& tensor, int peer, int tag) const {
  Tensors tensors{tensor};
  return transfer([&] { return backend_->send(tensors, peer, tag); }, peer);
}

Transfer Channel::recv(const at::Tensor& tensor, int peer, int tag) const {
  Tensors tensors{tensor};
  return transfer(
      [&] { return peer == any_rank ? backend_->recvAnysource(tensors, tag) : backend_->recv(tensors, peer, tag); },
      peer);
}

Transfer Channel::post(std::function<void(HostCollectives&)> steps) const {
  return transfer([&] { return direct_->post(std::move(steps)); });
}

Transfer Channel::post(const Message& message, const Tensors& tensors) const {
  return transfer([&] { return direct_->post(message, tensors); }, message.envelope.peer);
}

void Channels::shut_down(bool in_order) const {
  for (const Channel* channel : {&host, &device}) {
    if (are_borrowed || !channel->capabilities().needs_shutdown) continue;
    in_order ? channel->backend()->shutdown() : channel->backend()->abort();
  }
}

}  // namespace idist::detail
