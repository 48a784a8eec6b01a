#include <idist/collectives.hpp>
#include <idist/messages.hpp>
#include <numeric>
#include <set>
#include <thread>

#include "tests/conformance/suite.hpp"

namespace suite {
namespace {

using Tensors = std::vector<at::Tensor>;

// Makes the tensors of one dtype and form.
struct Maker {
  const Stage& stage;
  at::ScalarType dtype;
  const Form& form;

  at::Tensor values(int seed, std::optional<std::int64_t> rows = {}) const {
    Shape shape = form.shape;
    if (rows && !shape.empty()) shape.front() = *rows;
    return noise(dtype, shape, seed);
  }
  at::Tensor arranged(const at::Tensor& tensor) const { return arrange(tensor, form.memory, stage.device); }
  at::Tensor room() const { return arranged(values(999)); }

  Tensors each(const std::function<at::Tensor(int)>& of_member) const {
    Tensors tensors;
    tensors.reserve(stage.group.size());
    for (int member = 0; member < stage.group.size(); ++member) tensors.push_back(of_member(member));
    return tensors;
  }
};

void check_broadcast(const Maker& make, const idist::Group& group) {
  const int src = group.ranks().back();
  const bool is_src = group.rank() == group.size() - 1;
  const at::Tensor expected = make.values(1);
  const at::Tensor filled = is_src ? make.arranged(expected) : make.room();
  const idist::Work work = idist::broadcast_async(filled, src, group);
  const at::Tensor made = idist::broadcast(is_src ? make.arranged(expected) : at::Tensor(), src, group);
  expect_same(made, expected);
  expect(work.wait().is_same(filled));
  expect_same(filled, expected);
}

void check_gathers(const Maker& make, const idist::Group& group) {
  const Tensors even = make.each([&](int member) { return make.values(member); });
  const Tensors uneven = make.each([&](int member) { return make.values(member, (member + 2) % 3); });
  for (const Tensors& inputs : {even, uneven}) {
    const at::Tensor own = make.arranged(inputs[group.rank()]);
    const idist::Work work = idist::all_gather_async(own, group);
    const at::Tensor on_last = idist::gather(own, group.ranks().back(), group);
    expect_same(on_last, group.rank() == group.size() - 1 ? joined(inputs) : at::Tensor());
    expect_same(work.wait(), joined(inputs));
    expect(work.wait().device() == own.device() && !work.wait().is_alias_of(own));
  }
  const at::Tensor output = make.arranged(noise(make.dtype, joined(even).sizes().vec(), 999));
  expect(idist::all_gather_into(output, make.arranged(even[group.rank()]), group).is_same(output));
  expect_same(output, joined(even));

  const bool is_last = group.rank() == group.size() - 1;
  const at::Tensor on_last = is_last ? make.arranged(noise(make.dtype, joined(even).sizes().vec(), 999)) : at::Tensor();
  idist::gather_into(on_last, make.arranged(even[group.rank()]), group.ranks().back(), group);
  expect_same(on_last, is_last ? joined(even) : at::Tensor());
  expect_same(idist::scatter_into(make.room(), on_last, group.ranks().back(), group), even[group.rank()]);
}

void check_scatters(const Maker& make, const idist::Group& group) {
  const int src = group.ranks().back();
  const bool is_src = group.rank() == group.size() - 1;
  const auto piece = [&](int from, int to) { return make.values(10 * from + to, (from + 2 * to) % 3); };
  const Tensors pieces = make.each([&](int to) { return make.arranged(piece(group.rank(), to)); });
  expect_same(idist::scatter(is_src ? pieces : Tensors(), src, group), piece(group.size() - 1, group.rank()));
  const Tensors received = idist::all_to_all(pieces, group);
  for (int from = 0; from < group.size(); ++from) expect_same(received.at(from), piece(from, group.rank()));
  if (make.form.shape.empty()) return;

  const auto own_share = [&](const at::Tensor& whole) { return whole.tensor_split(group.size())[group.rank()]; };
  const at::Tensor seven = make.values(3, 7);
  const idist::Work work = idist::scatter_async(is_src ? make.arranged(seven) : at::Tensor(), src, group);
  expect_same(idist::all_to_all(make.arranged(make.values(group.rank())), group),
              joined(make.each([&](int from) { return own_share(make.values(from)); })));
  expect_same(work.wait(), own_share(seven));
}

void check_lists(const Stage& stage) {
  const idist::Group& group = stage.group;
  const auto own = [&] {
    const auto first = static_cast<float>(2 * group.rank());
    return Tensors{floats({first}).to(stage.device), floats({first + 1}).to(stage.device)};
  };
  const auto last = static_cast<float>(2 * group.size() - 2);
  for (const at::Tensor& one : idist::broadcast(own(), group.ranks().back(), group)) expect_same(one, floats({last}));
  std::vector<float> all(2UL * group.size());
  std::iota(all.begin(), all.end(), 0);
  const Tensors gathered = idist::all_gather(own(), group);
  expect(gathered.size() == 2 && !gathered[0].is_alias_of(gathered[1]));
  for (const at::Tensor& one : gathered) expect_same(one, floats(all));
}

void check_works(const Stage& stage) {
  const auto size = static_cast<float>(stage.group.size());
  const auto strided = [&] { return arrange(floats({1, 2}), Memory::WithGaps, stage.device); };
  const at::Tensor polled = strided();
  const idist::Work work = idist::all_reduce_async(polled, stage.group);
  while (!work.is_completed()) std::this_thread::yield();
  expect_same(polled, floats({size, 2 * size}));

  const at::Tensor dropped = strided();
  idist::all_reduce_async(dropped, stage.group);
  idist::barrier(stage.group);
  expect_same(dropped, floats({size, 2 * size}));

  expect(idist::Work().is_completed() && !idist::Work().wait().defined());
}

}  // namespace

void check_movement(const Stage& stage) {
  for_each_tensor(stage, [&](at::ScalarType dtype, const Form& form) {
    const Maker make{stage, dtype, form};
    check_broadcast(make, stage.group);
    check_gathers(make, stage.group);
    check_scatters(make, stage.group);
  });
  check_lists(stage);
  check_works(stage);
}

void check_messages(const Stage& stage) {
  const idist::Group& group = stage.group;
  const int rank = group.rank();
  const int size = group.size();
  if (size == 1) return expect_error([&] { idist::send(floats({1}), 0, 0, group); }, "needs two ranks");
  const int before = (rank + size - 1) % size;
  const int next = group.ranks()[(rank + 1) % size];
  const int previous = group.ranks()[before];

  for_each_tensor(stage, [&](at::ScalarType dtype, const Form& form) {
    const Maker make{stage, dtype, form};
    const at::Tensor later = make.room();
    const idist::Work receiving = idist::irecv(later, previous, idist::max_tag, group);
    const idist::Work sending = idist::isend(make.arranged(make.values(rank)), next, idist::max_tag, group);
    const at::Tensor now = make.room();
    if (rank == 0) idist::send(make.arranged(make.values(50)), next, 0, group);
    expect(idist::recv(now, previous, 0, group) == previous);
    if (rank != 0) idist::send(now, next, 0, group);
    expect_same(now, make.values(50));
    sending.wait();
    expect(receiving.source() == previous);
    expect_same(later, make.values(before));
  });

  // Tags pick messages in any order, and one tag keeps its order, whatever the order of the waits.
  const auto number = [&](int value) { return floats({static_cast<float>(value)}).to(stage.device); };
  for (int i = 0; i < 20; ++i) idist::isend(number(i), next, i % 2, group);
  std::vector<idist::Work> works(20);
  for (const int tag : {1, 0}) {
    for (int i = tag; i < 20; i += 2) works[i] = idist::irecv(number(-1), previous, tag, group);
  }
  for (int i = 19; i >= 0; --i) expect_same(works[i].wait(), number(i));

  // A message is incomplete until it is sent, stays under way across a barrier, and completes with no wait().
  const at::Tensor awaited = number(-1);
  const idist::Work receiving = idist::irecv(awaited, idist::any_rank, 3, group);
  expect(!receiving.is_completed());
  idist::barrier(group);
  idist::send(number(7), next, 3, group);
  while (!receiving.is_completed()) std::this_thread::yield();
  expect_same(awaited, number(7));
  expect(receiving.source() == previous);

  if (rank != 0) return idist::send(number(group.ranks()[rank]), group.ranks().front(), 4, group);
  std::set<int> senders{group.ranks().front()};
  for (int i = 1; i < size; ++i) {
    const int sender = idist::recv(awaited, idist::any_rank, 4, group);
    expect_same(awaited, number(sender));
    senders.insert(sender);
  }
  expect(std::ranges::equal(senders, group.ranks()));
}

}  // namespace suite
