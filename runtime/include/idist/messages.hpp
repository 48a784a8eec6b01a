// Tensors from one rank to one other. Messages between two ranks with one tag arrive in the order of sending.
#pragma once

#include <ATen/core/Tensor.h>

#include <idist/group.hpp>
#include <idist/work.hpp>

#pragma GCC visibility push(default)
namespace idist {

/// As `src`, takes a message from whichever member sends one.
inline constexpr int any_rank = -1;
/// Tags run from 0 to this, the largest that every MPI supports.
inline constexpr int max_tag = 32767;

/// Returns once `tensor` may be changed, which can be as late as the matching recv.
void send(const at::Tensor& tensor, int dst, int tag = 0, const Group& group = {});
Work isend(const at::Tensor& tensor, int dst, int tag = 0, const Group& group = {});

/// Fills `tensor`, which has the dtype and size of the one sent. Returns the sender, or -1 outside the group.
int recv(const at::Tensor& tensor, int src = any_rank, int tag = 0, const Group& group = {});
Work irecv(const at::Tensor& tensor, int src = any_rank, int tag = 0, const Group& group = {});

}  // namespace idist
#pragma GCC visibility pop
