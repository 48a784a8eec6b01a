#include "runtime/core/channel.hpp"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <idist/messages.hpp>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/backends/mpi/module.hpp"

namespace idist::detail {
namespace {

using Tensors = std::vector<at::Tensor>;

c10d::ReduceOp::RedOpType native(Op op) {
  using Native = c10d::ReduceOp;
  // In the order of Op.
  constexpr std::array ops = {Native::SUM,  Native::PRODUCT, Native::MIN,  Native::MAX,
                              Native::BAND, Native::BOR,     Native::BXOR, Native::AVG};
  return ops.at(static_cast<std::size_t>(op));
}

Transfer transfer(const std::function<c10::intrusive_ptr<c10d::Work>()>& start, int sender = 0) {
  try {
    const auto work = start();
    return {.wait =
                [work, sender] {
                  work->wait();
                  return sender == any_rank ? work->sourceRank() : sender;
                },
            .is_completed = [work] { return work->isCompleted(); }};
  } catch (const std::exception&) {
    return {.wait = [error = std::current_exception()]() -> int { std::rethrow_exception(error); },
            .is_completed = [] { return true; }};
  }
}

std::vector<Tensors> on_root(const Tensors& list) { return list.empty() ? std::vector<Tensors>() : std::vector<Tensors>(1, list); }

}  // namespace

Channel::Channel(c10::intrusive_ptr<c10d::Backend> backend)
    : backend_(to_shared(std::move(backend))),
      name_(backend_->getBackendName()) {}

Transfer Channel::all_reduce(const at::Tensor& tensor, Op op) const {
  Tensors tensors{tensor};
  return transfer([&] { return backend_->allreduce(tensors, {.reduceOp = native(op)}); });
}

Transfer Channel::reduce(const at::Tensor& tensor, int root, Op op) const {
  Tensors tensors{tensor};
  return transfer([&] { return backend_->reduce(tensors, {.reduceOp = native(op), .rootRank = root}); });
}

Transfer Channel::reduce_scatter(at::Tensor output, at::Tensor input, Op op) const {
  return transfer([&] { return backend_->_reduce_scatter_base(output, input, {.reduceOp = native(op)}); });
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
  return transfer([&] { return backend_->send(tensors, peer, tag); });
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
  if (const std::size_t end = text.find("] "); text.starts_with('[') && end != std::string::npos) text.erase(0, end + 2);
  std::ranges::replace(text, '\n', ' ');
  return text;
}

}  // namespace idist::detail
