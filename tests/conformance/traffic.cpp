// What a backend's queues and buffers must survive: every size around their limits, ranks that go about one call in
// different ways, and many calls under way in several groups.
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>

#include <idist/collectives.hpp>
#include <idist/context.hpp>
#include <idist/messages.hpp>
#include <idist/shared_memory.hpp>

#include "tests/conformance/suite.hpp"

namespace suite {
namespace {

// How one rank goes about a call.
enum class Manner { Blocking, Async, Shared, SharedAtOffset, Strided };

at::Tensor values_of(int rank, std::int64_t length) {
  return at::arange(length, at::kInt).mul_(7919 + 104729 * rank).add_(rank);
}

at::Tensor sum_over(const idist::Group& group, std::int64_t length) {
  at::Tensor sum = at::empty({length}, at::kInt).zero_();
  for (const int rank : group.ranks()) sum.add_(values_of(rank, length));
  return sum;
}

at::Tensor held(const at::Tensor& values, Manner manner) {
  if (manner == Manner::Shared) return idist::move_to_shared_memory(values.clone());
  if (manner != Manner::SharedAtOffset)
    return arrange(values, manner == Manner::Strided ? Memory::WithGaps : Memory::Contiguous, c10::kCPU);
  return idist::shared_empty({values.numel() + 3}, at::kInt).narrow(0, 3, values.numel()).copy_(values);
}

void check_length(const idist::Group& group, std::int64_t length, Manner manner) {
  const int rank = group.ranks()[group.rank()];
  const int last = group.ranks().back();
  const bool blocks = manner != Manner::Async;
  const auto own = [&](std::int64_t count) { return held(values_of(rank, count), manner); };

  at::Tensor tensor = own(length);
  blocks ? idist::all_reduce(tensor, group) : idist::all_reduce_async(tensor, group).wait();
  expect_same(tensor, sum_over(group, length));

  tensor = own(length);
  idist::reduce(tensor, last, idist::Op::Sum, group);
  expect_same(tensor, rank == last ? sum_over(group, length) : values_of(rank, length));

  tensor = own(length);
  blocks ? idist::broadcast(tensor, last, group) : idist::broadcast_async(tensor, last, group).wait();
  expect_same(tensor, values_of(last, length));

  const at::Tensor whole = own(length * group.size());
  blocks ? idist::reduce_scatter_into(tensor, whole, idist::Op::Sum, group)
         : idist::reduce_scatter_into_async(tensor, whole, idist::Op::Sum, group).wait();
  expect_same(tensor, sum_over(group, whole.numel()).narrow(0, group.rank() * length, length));

  tensor = own(length);
  blocks ? idist::all_gather_into(whole, tensor, group) : idist::all_gather_into_async(whole, tensor, group).wait();
  std::vector<at::Tensor> parts;
  for (const int member : group.ranks()) parts.push_back(values_of(member, length));
  expect_same(whole, joined(parts));

  const bool is_last = rank == last;
  whole.zero_();
  blocks ? idist::gather_into(whole, tensor, last, group) : idist::gather_into_async(whole, tensor, last, group).wait();
  if (is_last) expect_same(whole, joined(parts));
  tensor.zero_();
  blocks ? idist::scatter_into(tensor, whole, last, group)
         : idist::scatter_into_async(tensor, whole, last, group).wait();
  expect_same(tensor, parts[group.rank()]);

  std::vector<at::Tensor> shares;
  for (const int member : group.ranks())
    shares.push_back(values_of(member, whole.numel()).narrow(0, group.rank() * length, length));
  const at::Tensor given = own(whole.numel());
  blocks ? idist::all_to_all_into(whole, given, group) : idist::all_to_all_into_async(whole, given, group).wait();
  expect_same(whole, joined(shares));
  expect_same(idist::all_to_all_into(given, given, group), joined(shares));

  if (group.size() > 1) {
    const int before = (group.rank() + group.size() - 1) % group.size();
    const idist::Work sending = idist::isend(tensor, group.ranks()[(group.rank() + 1) % group.size()], 0, group);
    const at::Tensor received = own(length);
    idist::recv(received, group.ranks()[before], 0, group);
    expect_same(received, parts[before]);
    sending.wait();
  }
  if (idist::backend() != "shm") return;
  // The input lies where the first member's part will go.
  idist::all_gather_into(whole, whole.narrow(0, 0, length).copy_(tensor), group);
  expect_same(whole, joined(parts));
}

}  // namespace

void check_sizes(const idist::Group& group) {
  for (const std::int64_t length : {0, 4, 5, 511, 1025, 16'384, 70'001}) {
    for (const Manner manner : {Manner::Blocking, Manner::Shared, Manner::SharedAtOffset})
      check_length(group, length, manner);
    for (const int shift : {0, 2}) check_length(group, length, static_cast<Manner>((group.rank() + shift + 1) % 5));
  }
  expect_error([&] { idist::reduce_scatter_into(floats({1, 2}), floats({1}), idist::Op::Sum, group); }, "cannot cut");
  expect_error([&] { idist::all_to_all_into(floats({1}), at::empty({std::int64_t{2} * group.size()}), group); },
               "cannot put");
}

void check_concurrent_calls(const std::vector<idist::Group>& groups) {
  constexpr int calls = 24;
  std::vector<idist::Group> own;
  std::ranges::copy_if(groups, std::back_inserter(own), &idist::Group::is_member);
  // Ranks start the groups' calls in opposite orders, so each group must make progress without its caller.
  if (idist::Group().rank() % 2 != 0) std::ranges::reverse(own);
  std::vector<std::pair<idist::Work, at::Tensor>> under_way;
  for (const idist::Group& group : own) {
    for (std::int64_t call = 0; call < calls; ++call) {
      const std::int64_t length = 1 + call * call * 40;
      const at::Tensor tensor =
          held(values_of(idist::Group().rank(), length), call % 3 == 0 ? Manner::Shared : Manner::Async);
      const int src = group.ranks()[call % group.size()];
      if (call % 2 == 0) under_way.emplace_back(idist::all_reduce_async(tensor, group), sum_over(group, length));
      if (call % 2 != 0) under_way.emplace_back(idist::broadcast_async(tensor, src, group), values_of(src, length));
    }
  }
  for (; !under_way.empty(); under_way.pop_back()) expect_same(under_way.back().first.wait(), under_way.back().second);
}

}  // namespace suite
