// The c10d face of a group, which DDP and other LibTorch code use; and a group of the caller's own for sync().
#include "tests/conformance/process_group.hpp"

#include <idist/collectives.hpp>
#include <idist/context.hpp>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "runtime/backends/gloo/gloo.hpp"
#include "tests/conformance/suite.hpp"

namespace suite {

using Tensors = std::vector<at::Tensor>;

void check_process_group(const Stage& stage) {
  const auto group = idist::process_group(stage.group);
  expect(!group == (idist::backend() == "serial" || !stage.group.is_member()));
  if (!group) return;
  const int rank = group->getRank();
  const int size = group->getSize();
  expect(rank == stage.group.rank() && size == stage.group.size());
  const auto number = [&](int value) { return floats({static_cast<float>(value)}).to(stage.device); };
  const auto each = [&](int first, int step) {
    Tensors tensors;
    for (int member = 0; member < size; ++member) tensors.push_back(number(first + step * member));
    return tensors;
  };

  Tensors own{number(rank + 1)};
  const auto future = group->allreduce(own)->getFuture();
  future->wait();
  expect_same(future->value().toTensorVector().at(0), number(size * (size + 1) / 2));

  own = {number(rank)};
  group->broadcast(own, {.rootRank = size - 1})->wait();
  expect_same(own[0], number(size - 1));

  own = {number(rank)};
  std::vector<Tensors> lists(1, each(-1, 0));
  group->allgather(lists, own)->wait();
  expect_same(joined(lists[0]), joined(each(0, 1)));

  lists = std::vector<Tensors>(rank == 0 ? 1 : 0, each(5, 2));
  group->scatter(own, lists)->wait();
  expect_same(own[0], number(5 + 2 * rank));

  // One call may come through either face.
  own = {number(1)};
  if (rank == 0) group->allreduce(own)->wait();
  if (rank != 0) idist::all_reduce(own[0], stage.group);
  expect_same(own[0], number(size));
  group->barrier()->wait();
}

std::function<float(float)> sum_through_process_group() {
  return [group = idist::process_group()](float value) {
    Tensors tensors{floats({value})};
    const auto future = group->allreduce(tensors)->getFuture();
    future->waitAndThrow();
    return tensors[0].item<float>();
  };
}

void start_sum_and_forget(const at::Tensor& tensor) {
  Tensors tensors{tensor};
  idist::process_group()->allreduce(tensors);
}

std::function<float(float)> adopt_own_group(const std::string& file, int rank, int size) {
  const auto store = c10::make_intrusive<c10d::FileStore>(file, size);
  const auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, size);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO,
                    idist::detail::make_gloo(store, rank, size, {.interfaces = {"lo"}}, idist::default_timeout));
  group->setDefaultBackend(c10d::ProcessGroup::GLOO);
  idist::sync(group);
  return [group](float value) {
    Tensors tensors{floats({value})};
    group->allreduce(tensors)->wait();
    return tensors[0].item<float>();
  };
}

}  // namespace suite
