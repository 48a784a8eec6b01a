// Numbers, text and JSON types; the one-rank helpers; ranks outside a group; and calls that must be refused.
#include <cmath>
#include <idist/idist.hpp>
#include <map>

#include "tests/conformance/suite.hpp"

namespace suite {
namespace {

using idist::Op;

struct Settings {
  std::string name;
  std::map<std::string, double> rates;

  bool operator==(const Settings&) const = default;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Settings, name, rates)

// `value` gives each number from 0 to 99 a value.
template <class T>
void check_type(const idist::Group& group, T (*value)(int)) {
  const int rank = group.rank();
  const int last = group.size() - 1;
  const int root = group.ranks().back();
  const auto each = [&](int first, int step) {
    std::vector<T> values;
    for (int member = 0; member <= last; ++member) values.push_back(value(first + step * member));
    return values;
  };
  expect(idist::broadcast(value(rank), root, group) == value(last));
  expect(idist::broadcast(rank == last ? std::optional(value(9)) : std::nullopt, root, group) == value(9));
  expect(idist::all_gather(value(rank), group) == each(0, 1));
  expect(idist::gather(value(rank), root, group) == (rank == last ? each(0, 1) : std::vector<T>()));
  expect(idist::scatter(rank == last ? each(20, 1) : std::vector<T>(), root, group) == value(20 + rank));
  expect(idist::all_to_all(each(10 * rank, 1), group) == each(rank, 10));
  if (last > 0 && rank == 0) idist::send(value(5), root, 8, group);
  if (last > 0 && rank == last) {
    T received{};
    expect(idist::recv(received, idist::any_rank, 8, group) == group.ranks().front() && received == value(5));
  }
}

}  // namespace

void check_values(const idist::Group& group) {
  check_type<bool>(group, [](int i) { return i % 3 == 0; });
  check_type<int>(group, [](int i) { return 16777217 + i; });
  check_type<std::uint64_t>(group, [](int i) { return UINT64_MAX - i; });
  check_type<double>(group, [](int i) { return 0.1 * (i + 1); });
  check_type<std::string>(group, [](int i) { return i == 0 ? "" : "héllo 世界" + std::string(i, '\0') + "\xff"; });
  check_type<Settings>(group,
                       [](int i) { return Settings{std::string(i, '\xfe'), {{"é", 0.1 * i}, {"∞", HUGE_VAL}}}; });

  const int rank = group.rank();
  const int size = group.size();
  const int first = group.ranks().front();
  expect(idist::broadcast(rank == 0 ? "literal" : "", first, group) == "literal");
  expect(idist::all_gather(nlohmann::json(), group) == std::vector<nlohmann::json>(size));
  expect_same(idist::broadcast(rank == 0 ? std::optional(floats({4})) : std::nullopt, first, group), floats({4}));

  static_assert(std::is_same_v<decltype(idist::all_reduce(short{1})), short>);
  expect(idist::all_reduce((1LL << 53) + 1, group) == size * ((1LL << 53) + 1));
  expect(idist::all_reduce(UINT64_MAX / 2 + rank, "Max", group) == UINT64_MAX / 2 + size - 1);
  expect(idist::all_reduce(1U << rank, std::string("or"), group) == (1U << size) - 1);
  expect(idist::all_reduce(static_cast<float>(rank), Op::Average, group) == static_cast<float>(size - 1) / 2);
  expect(idist::all_reduce(rank == 0, Op::And, group) == (size == 1));
  expect(idist::reduce(rank + 1, first, Op::Sum, group) == (rank == 0 ? size * (size + 1) / 2 : rank + 1));
  expect(idist::reduce_scatter(group.ranks(), Op::Sum, group) == size * idist::get_rank());
}

void check_one_rank_helpers(const idist::Group& group) {
  const int chosen = group.ranks().back();
  const bool is_chosen = idist::get_rank() == chosen;
  const auto own_rank = [] { return idist::get_rank(); };
  for (const bool with_barrier : {false, true}) {
    expect(idist::one_rank_only(own_rank, chosen, with_barrier, group) ==
           (is_chosen ? std::optional(chosen) : std::nullopt));
  }

  // The ranks share a clock, since they share a machine.
  const auto now = [] { return std::chrono::steady_clock::now().time_since_epoch().count(); };
  for (const bool local : {false, true}) {
    const int own = local ? idist::get_local_rank() : idist::get_rank();
    // Only local rank 0 is sure to be on every node.
    const int first = local && idist::get_nnodes() > 1 ? 0 : idist::broadcast(own, chosen, group);
    const auto time = idist::one_rank_first(now, first, local, group);
    const auto firsts_done = idist::all_reduce(own == first ? time : 0, Op::Max, group);
    expect(own == first || time >= firsts_done);
  }

  int runs = 0;
  const auto fails = [&] {
    ++runs;
    throw idist::Error("the disk is full");
  };
  const std::string seen = is_chosen ? "the disk is full" : ": idist::Error: the disk is full";
  expect_error([&] { idist::one_rank_first(fails, chosen, false, group); }, seen);
  expect_error([&] { idist::one_rank_only(fails, chosen, true, group); }, seen);
  expect(runs == (is_chosen ? 2 : 0));
  expect(idist::all_reduce(1, group) == group.size());
}

void check_outsiders(const idist::Group& group) {
  const int root = group.ranks().front();
  const at::Tensor own = floats({1, 2, 3, 4, 5});
  expect(group.rank() == -1 && idist::get_rank(group) == -1 && !group.is_member());
  for (const at::Tensor& result :
       {idist::all_reduce(own, group), idist::reduce(own, root, Op::Sum, group), idist::reduce_scatter(own, group),
        idist::broadcast(own, root, group), idist::all_gather(own, group), idist::gather(own, root, group),
        idist::all_gather_into(floats({}), own, group), idist::scatter(own, root, group), idist::all_to_all(own, group),
        idist::all_reduce(std::vector{own, own}, Op::Sum, group).back(), idist::isend(own, root, 0, group).wait()}) {
    expect_same(result, floats({1, 2, 3, 4, 5}));
  }
  expect(idist::all_reduce(7, group) == 7 && idist::broadcast("own", root, group) == "own");
  expect(idist::all_gather(7, group) == std::vector{7} && idist::gather("own", root, group).at(0) == "own");
  expect(idist::scatter(std::vector{8, 9}, root, group) == 8 && idist::recv(own, root, 0, group) == -1);
  expect(!idist::one_rank_only([] { return 1; }, root, true, group));
  expect(idist::one_rank_first([] { return 1; }, root, false, group) == 1);
  idist::barrier(group);
}

void check_bad_arguments() {
  const int size = idist::get_world_size();
  const at::Tensor one = floats({1});
  expect_error([&] { idist::all_reduce(one, "median"); }, "unknown reduction 'median'");
  expect_error([&] { idist::all_reduce(at::Tensor()); }, "undefined tensor");
  expect_error([&] { idist::all_reduce(one.expand({3})); }, "clone()");
  expect_error([&] { idist::all_gather(one.to_sparse()); }, "dense tensors");
  expect_error([&] { idist::all_reduce(std::vector<at::Tensor>()); }, "empty list");
  expect_error([&] { idist::all_reduce(std::vector{one, floats({1, 2})}); }, "float32[1] and float32[2]");
  expect_error([&] { idist::broadcast(one, size); }, "src is " + std::to_string(size));
  expect_error([&] { idist::broadcast(std::optional<int>(), idist::get_rank()); }, "has no value");
  expect_error([&] { idist::gather(one, -1); }, "dst is -1");
  expect_error([&] { idist::reduce_scatter(one.squeeze()); }, "equal shares");
  expect_error([&] { idist::all_gather_into(floats({}), one); }, "cannot put");
  expect_error([&] { idist::all_to_all(std::vector<int>(size + 1)); }, "one entry for each");
  expect_error([&] { idist::send(one, 0, idist::max_tag + 1); }, "tag is 32768");
  expect_error([&] { idist::new_group({}); }, "at least one rank");
  expect_error([&] { idist::new_group({0, 0}); }, "rank 0 twice");
  expect_error([&] { idist::new_group({size}); }, "which is not in the world group");
  expect_error([&] { idist::one_rank_only([] {}, size); }, "which is not in the world group");
  expect_error([&] { idist::one_rank_first([] {}, size, true); }, "cannot go first");
  expect_error([&] { idist::initialize(); }, "call finalize() first");
  if (size == 1) return;
  expect_error([&] { idist::send(one, idist::get_rank()); }, "this rank itself");
  expect_error([&] { idist::all_to_all(one); }, "equal shares");
}

}  // namespace suite
