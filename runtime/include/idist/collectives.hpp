// Collectives on tensors of any dtype, shape, stride and device. All members of a group make the same calls in the
// same order. Autograd does not follow them, but notices what they overwrite. <idist/values.hpp> has the forms for
// numbers, text and JSON types.
#pragma once

#include <ATen/core/Tensor.h>

#include <idist/group.hpp>
#include <idist/op.hpp>
#include <idist/work.hpp>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

/// Reduces `tensor` in place over all ranks, and returns it.
at::Tensor all_reduce(const at::Tensor& tensor, Reduction op = Op::Sum, const Group& group = {});
Work all_reduce_async(const at::Tensor& tensor, Reduction op = Op::Sum, const Group& group = {});

/// Reduces `tensor` in place on `dst`, leaves it unchanged elsewhere, and returns it.
at::Tensor reduce(const at::Tensor& tensor, int dst = 0, Reduction op = Op::Sum, const Group& group = {});
Work reduce_async(const at::Tensor& tensor, int dst = 0, Reduction op = Op::Sum, const Group& group = {});

/// Returns this rank's equal share, along axis 0, of the reduction. `tensor` is left unchanged.
at::Tensor reduce_scatter(const at::Tensor& tensor, Reduction op = Op::Sum, const Group& group = {});
Work reduce_scatter_async(const at::Tensor& tensor, Reduction op = Op::Sum, const Group& group = {});

/// reduce_scatter with no allocation. `tensor` has size() times the elements of `output`, which is returned.
at::Tensor reduce_scatter_into(const at::Tensor& output, const at::Tensor& tensor, Reduction op = Op::Sum,
                               const Group& group = {});
Work reduce_scatter_into_async(const at::Tensor& output, const at::Tensor& tensor, Reduction op = Op::Sum,
                               const Group& group = {});

/// Fills `tensor` with that of `src`, and returns it. A receiver that passes an undefined tensor gets a new one,
/// and in the async form first waits for its shape.
at::Tensor broadcast(const at::Tensor& tensor, int src = 0, const Group& group = {});
Work broadcast_async(const at::Tensor& tensor, int src = 0, const Group& group = {});

/// Returns the ranks' tensors joined along axis 0, in whose length they may differ. A 0-d tensor counts as one row.
/// The async form first waits for the shapes.
at::Tensor all_gather(const at::Tensor& tensor, const Group& group = {});
Work all_gather_async(const at::Tensor& tensor, const Group& group = {});

/// all_gather for equal sizes, with no exchange of shapes. `output` has size() times the elements, and is returned.
at::Tensor all_gather_into(const at::Tensor& output, const at::Tensor& tensor, const Group& group = {});
Work all_gather_into_async(const at::Tensor& output, const at::Tensor& tensor, const Group& group = {});

/// all_gather with the result on `dst` alone; the other members get an undefined tensor.
at::Tensor gather(const at::Tensor& tensor, int dst = 0, const Group& group = {});
Work gather_async(const at::Tensor& tensor, int dst = 0, const Group& group = {});

/// gather for equal sizes, with no exchange of shapes. Only `dst` needs an `output`, with size() times the elements.
/// Returns `output`.
at::Tensor gather_into(const at::Tensor& output, const at::Tensor& tensor, int dst = 0, const Group& group = {});
Work gather_into_async(const at::Tensor& output, const at::Tensor& tensor, int dst = 0, const Group& group = {});

/// Returns this rank's share of the tensor of `src`, cut along axis 0 as by tensor_split; or its entry in the
/// `pieces` of `src`, which have one dtype and any shapes. Receivers may pass an undefined tensor or no pieces; if
/// they pass one, the result is on its device. The async forms first wait for the shapes.
at::Tensor scatter(const at::Tensor& tensor, int src = 0, const Group& group = {});
at::Tensor scatter(const std::vector<at::Tensor>& pieces, int src = 0, const Group& group = {});
Work scatter_async(const at::Tensor& tensor, int src = 0, const Group& group = {});
Work scatter_async(const std::vector<at::Tensor>& pieces, int src = 0, const Group& group = {});

/// scatter for equal sizes, with no exchange of shapes. Only `src` needs a `tensor`, with size() times the elements of
/// `output`, which is returned.
at::Tensor scatter_into(const at::Tensor& output, const at::Tensor& tensor, int src = 0, const Group& group = {});
Work scatter_into_async(const at::Tensor& output, const at::Tensor& tensor, int src = 0, const Group& group = {});

/// Sends the i-th equal share of `tensor`, along axis 0, to the i-th member. Returns the shares received, joined.
at::Tensor all_to_all(const at::Tensor& tensor, const Group& group = {});
Work all_to_all_async(const at::Tensor& tensor, const Group& group = {});
/// The same with no allocation. `output` has as many elements as `tensor`, and is returned.
at::Tensor all_to_all_into(const at::Tensor& output, const at::Tensor& tensor, const Group& group = {});
Work all_to_all_into_async(const at::Tensor& output, const at::Tensor& tensor, const Group& group = {});
/// Sends pieces[i] to the i-th member, and returns what each member sent here. One dtype, any shapes.
std::vector<at::Tensor> all_to_all(const std::vector<at::Tensor>& pieces, const Group& group = {});

/// Returns once every member has called it, and throws MismatchError if their calls so far differ.
void barrier(const Group& group = {});

/// For a process that drives several devices: one tensor per device, all of one shape and dtype, as many on each
/// rank. Each tensor counts as a participant. broadcast sends the first tensor of `src`, reduce writes the first of
/// `dst`, and all_gather returns, on each device, all tensors joined in the order of rank, then device.
std::vector<at::Tensor> all_reduce(const std::vector<at::Tensor>& tensors, Reduction op = Op::Sum,
                                   const Group& group = {});
std::vector<at::Tensor> reduce(const std::vector<at::Tensor>& tensors, int dst = 0, Reduction op = Op::Sum,
                               const Group& group = {});
std::vector<at::Tensor> broadcast(const std::vector<at::Tensor>& tensors, int src = 0, const Group& group = {});
std::vector<at::Tensor> all_gather(const std::vector<at::Tensor>& tensors, const Group& group = {});

/// Sums within `group`.
inline at::Tensor all_reduce(const at::Tensor& tensor, const Group& group) {
  return all_reduce(tensor, Op::Sum, group);
}
inline Work all_reduce_async(const at::Tensor& tensor, const Group& group) {
  return all_reduce_async(tensor, Op::Sum, group);
}
inline at::Tensor reduce_scatter(const at::Tensor& tensor, const Group& group) {
  return reduce_scatter(tensor, Op::Sum, group);
}

}  // namespace idist
#pragma GCC visibility pop
