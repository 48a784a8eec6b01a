#include "runtime/backends/cpu/tensor_steps.hpp"

#include <ATen/core/functional.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>

#include <unordered_set>

#include "runtime/backends/plain.hpp"

namespace idist::detail::shm {
namespace {

at::Tensor plain_as(const at::Tensor& tensor, at::ScalarType dtype) {
  if (is_plain_on_cpu(tensor) && tensor.scalar_type() == dtype) return tensor;
  return tensor.new_empty(tensor.sizes(), dtype).copy_(tensor);
}

ReductionBuffers in_place(const at::Tensor& buffer, Form form) {
  return {buffer.const_data_ptr(), buffer.data_ptr(), buffer.nbytes(), form.dtype, form.op};
}

void divide(const at::Tensor& buffer, Form form) {
  if (form.divisor != 1) buffer.div_(form.divisor, "trunc");
}

Share share_in(const at::Tensor& buffer) {
  return buffer.defined() ? share_at(buffer.const_data_ptr(), buffer.nbytes()) : Share();
}

// Every member's `rows`, which are as many as `counts` says, joined along axis 0.
at::Tensor gather_rows(HostCollectives& host, const Call& call, const at::Tensor& rows, c10::IntArrayRef counts) {
  std::vector<std::int64_t> shape = rows.sizes().vec();
  shape.front() = std::reduce(counts.begin(), counts.end());
  at::Tensor all = rows.new_empty(shape);
  const at::Tensor own = plain(rows);
  host.exchange(call, std::vector(counts.size(), share_in(own)), c10::fmap(all.split_with_sizes(counts), share_in));
  return all;
}

}  // namespace

at::Tensor plain(const at::Tensor& tensor) { return plain_as(tensor, tensor.scalar_type()); }

void put_back(const at::Tensor& target, const at::Tensor& buffer) {
  if (!target.is_same(buffer)) target.copy_(buffer);
}

TensorSteps all_reduce_steps(const Tensors& tensors, Form form) {
  return [=](HostCollectives& host, const Call& call) {
    const auto flat = [](const at::Tensor& tensor) { return tensor.reshape({-1}); };
    const at::Tensor buffer =
        plain_as(tensors.size() == 1 ? tensors[0] : at::cat(c10::fmap(tensors, flat)), form.dtype);
    host.all_reduce(call, in_place(buffer, form));
    divide(buffer, form);
    if (tensors.size() == 1) return put_back(tensors[0], buffer);
    std::int64_t offset = 0;
    for (const at::Tensor& tensor : tensors) {
      tensor.copy_(
          buffer.narrow(0, std::exchange(offset, offset + tensor.numel()), tensor.numel()).view(tensor.sizes()));
    }
  };
}

TensorSteps sparse_sum_steps(const at::Tensor& tensor, int members) {
  return [=](HostCollectives& host, const Call& call) {
    const at::Tensor own = tensor.coalesce();
    const std::int64_t count = own._nnz();
    std::vector<std::int64_t> counts(members);
    host.all_gather(call, &count, counts.data(), sizeof count);
    const at::Tensor indices = gather_rows(host, call, own._indices().t(), counts).t();
    const at::Tensor values = gather_rows(host, call, own._values(), counts);
    tensor.copy_(at::_sparse_coo_tensor_unsafe(indices, values, tensor.sizes(), tensor.options()).coalesce());
  };
}

TensorSteps reduce_steps(const at::Tensor& tensor, Form form, int root, int own) {
  return [=](HostCollectives& host, const Call& call) {
    const at::Tensor buffer = plain_as(tensor, form.dtype);
    host.reduce(call, in_place(buffer, form), root);
    if (own != root) return;
    divide(buffer, form);
    put_back(tensor, buffer);
  };
}

TensorSteps broadcast_steps(const at::Tensor& tensor, int root, int own) {
  return [=](HostCollectives& host, const Call& call) {
    const at::Tensor buffer = plain(tensor);
    host.broadcast(call, buffer.data_ptr(), buffer.nbytes(), root);
    if (own != root) put_back(tensor, buffer);
  };
}

TensorSteps all_gather_steps(const Tensors& shares, const at::Tensor& input) {
  return [=](HostCollectives& host, const Call& call) {
    const at::Tensor all = input.new_empty({std::ssize(shares), input.numel()});
    host.all_gather(call, plain(input).const_data_ptr(), all.data_ptr(), input.nbytes());
    for (std::int64_t member = 0; member < std::ssize(shares); ++member) {
      shares[member].copy_(all[member].view(shares[member].sizes()));
    }
  };
}

TensorSteps all_gather_into_steps(const Tensors& outputs, const Tensors& inputs) {
  return [=](HostCollectives& host, const Call& call) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const at::Tensor buffer = plain(outputs[i]);
      host.all_gather(call, plain(inputs[i]).const_data_ptr(), buffer.data_ptr(), inputs[i].nbytes());
      put_back(outputs[i], buffer);
    }
  };
}

TensorSteps reduce_scatter_steps(const Tensors& outputs, const Tensors& inputs, const std::vector<Form>& forms) {
  return [=](HostCollectives& host, const Call& call) {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const auto [dtype, op, _] = forms[i];
      const at::Tensor buffer = plain_as(outputs[i], dtype);
      host.reduce_scatter(call,
                          {plain_as(inputs[i], dtype).const_data_ptr(), buffer.data_ptr(), buffer.nbytes(), dtype, op});
      divide(buffer, forms[i]);
      put_back(outputs[i], buffer);
    }
  };
}

TensorSteps exchange_steps(const Tensors& outgoing, const Tensors& incoming) {
  return [=](HostCollectives& host, const Call& call) {
    std::unordered_set<const c10::StorageImpl*> written;
    const Tensors received = c10::fmap(incoming, [&](const at::Tensor& share) {
      if (share.defined()) written.insert(share.storage().unsafeGetStorageImpl());
      return share.defined() ? plain(share) : share;
    });
    const Tensors sent = c10::fmap(outgoing, [&](const at::Tensor& share) {
      if (!share.defined()) return share;
      return plain(written.contains(share.storage().unsafeGetStorageImpl()) ? share.clone() : share);
    });
    host.exchange(call, c10::fmap(sent, share_in), c10::fmap(received, share_in));
    for (std::size_t member = 0; member < incoming.size(); ++member) put_back(incoming[member], received[member]);
  };
}

}  // namespace idist::detail::shm
