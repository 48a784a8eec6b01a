#include "runtime/collectives/channel.hpp"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <future>
#include <idist/messages.hpp>

#include "runtime/backends/c10d_terms.hpp"
#include "runtime/backends/mpi/module.hpp"

namespace idist::detail {
namespace {

using Tensors = std::vector<at::Tensor>;

// Gloo's collectives cannot be aborted, but nobody has to go on waiting for one.
Transfer interruptible(const c10::intrusive_ptr<c10d::Work>& work) {
  struct Alarm {
    std::promise<void> promise;
    std::shared_future<void> rung = promise.get_future();
    std::once_flag once;

    void ring() {
      std::call_once(once, [this] { promise.set_value(); });
    }
  };
  const auto alarm = std::make_shared<Alarm>();
  work->getFuture()->addCallback([alarm](c10::ivalue::Future&) { alarm->ring(); });
  return {.wait =
              [work, alarm] {
                alarm->rung.wait();
                if (!work->getFuture()->completed()) throw std::runtime_error("interrupted");
                work->wait();
                return 0;
              },
          .is_completed = [work] { return work->isCompleted(); },
          .interrupt = [alarm] { alarm->ring(); }};
}

std::vector<Tensors> on_root(const Tensors& list) {
  return list.empty() ? std::vector<Tensors>() : std::vector<Tensors>(1, list);
}

}  // namespace

Channel::Channel(c10::intrusive_ptr<c10d::Backend> backend) : Channel(to_shared(std::move(backend))) {}

Channel::Channel(std::shared_ptr<c10d::Backend> backend)
    : backend_(std::move(backend)), name_(backend_->getBackendName()) {
  // LibTorch has several implementations, named nccl, nccl2 and nccl-lazy.
  if (name_.starts_with("nccl")) name_ = "nccl";
}

// `peer` is given for a message.
template <class Start>
Transfer Channel::transfer(const Start& start, std::optional<int> peer) const try {
  const c10::intrusive_ptr<c10d::Work> work = start();
  const bool is_gloo = name_ == "gloo";
  if (is_gloo && !peer) return interruptible(work);
  Transfer made{.wait =
                    [work, peer] {
                      if (!work->wait()) throw std::runtime_error("interrupted");
                      return peer == any_rank ? work->sourceRank() : peer.value_or(0);
                    },
                .is_completed = [work] { return work->isCompleted(); }};
  if (is_gloo) made.interrupt = [work] { work->abort(); };
  return made;
} catch (const std::exception&) {
  return {.wait = [error = std::current_exception()]() -> int { std::rethrow_exception(error); },
          .is_completed = [] { return true; }};
}

Transfer Channel::all_reduce(const at::Tensor& tensor, Op op) const {
  Tensors tensors{tensor};
  return transfer([&] { return backend_->allreduce(tensors, {.reduceOp = to_c10d(op)}); });
}

Transfer Channel::reduce(const at::Tensor& tensor, int root, Op op) const {
  Tensors tensors{tensor};
  return transfer([&] { return backend_->reduce(tensors, {.reduceOp = to_c10d(op), .rootRank = root}); });
}

Transfer Channel::reduce_scatter(at::Tensor output, at::Tensor input, Op op) const {
  return transfer([&] { return backend_->_reduce_scatter_base(output, input, {.reduceOp = to_c10d(op)}); });
}

Transfer Channel::broadcast(const at::Tensor& tensor, int root) const {
  Tensors tensors{tensor};
  return transfer([&] { return backend_->broadcast(tensors, {.rootRank = root}); });
}

Transfer Channel::all_gather(at::Tensor output, at::Tensor input) const {
  return transfer([&] { return backend_->_allgather_base(output, input); });
}

Transfer Channel::gather(const Tensors& outputs, const at::Tensor& input, int root) const {
  Tensors inputs{input};
  auto lists = on_root(outputs);
  return transfer([&] { return backend_->gather(lists, inputs, {.rootRank = root}); });
}

Transfer Channel::scatter(const at::Tensor& output, const Tensors& inputs, int root) const {
  Tensors outputs{output};
  auto lists = on_root(inputs);
  return transfer([&] { return backend_->scatter(outputs, lists, {.rootRank = root}); });
}

Transfer Channel::all_to_all(at::Tensor output, at::Tensor input, std::vector<std::int64_t> output_counts,
                             std::vector<std::int64_t> input_counts) const {
  return transfer([&] { return backend_->alltoall_base(output, input, output_counts, input_counts); });
}

Transfer Channel::barrier(c10::Device device) const {
  c10d::BarrierOptions options{.device = device};
  if (device.is_cuda()) options.device_ids = {device.index()};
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

void Channel::shut_down(bool in_order) const {
  if (in_order) {
    backend_->shutdown();
  } else {
    backend_->abort();
  }
}

Channel mpi_channel(const std::vector<int>& ranks, std::chrono::milliseconds timeout) {
  return Channel(mpi_module().make_backend(ranks, timeout));
}

std::optional<std::string> read_key(c10d::Store& store, const std::string& key) {
  return store.check({key}) ? std::optional(store.get_to_str(key)) : std::nullopt;
}

void write_key(c10d::Store& store, const std::string& key, const std::string& value) { store.set(key, value); }

int gpu_count() { return at::detail::getCUDAHooks().hasCUDA() ? at::detail::getCUDAHooks().deviceCount() : 0; }

c10::Device current_gpu() { return c10::impl::VirtualGuardImpl(c10::kCUDA).getDevice(); }

void select_gpu(c10::Device device) {
  at::globalContext().lazyInitDevice(c10::kCUDA);
  c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device);
}

std::string gist_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  std::string text = from_torch ? from_torch->what_without_backtrace() : error.what();
  text = text.substr(0, text.find(" This is typically caused by"));
  if (const std::size_t end = text.find("] "); text.starts_with('[') && end != std::string::npos)
    text.erase(0, end + 2);
  std::ranges::replace(text, '\n', ' ');
  return text;
}

}  // namespace idist::detail
