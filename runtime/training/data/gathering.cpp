#include "runtime/training/data/gathering.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/values.hpp>
#include <numeric>

#include "runtime/collectives/extension.hpp"
#include "runtime/training/replicas/fingerprint.hpp"

namespace idist::detail {

at::Tensor gather_in_order(const at::Tensor& rows, const Origins& origins, bool presharded, const Group& group) {
  const PurposeScope scope(Purpose::Gathering, group);
  constexpr int bits_of_index = 40;
  std::vector<std::int64_t> places;
  for (const auto& [first, count] : origins.runs) {
    const std::int64_t start =
        static_cast<std::int64_t>(first) + (presharded ? std::int64_t{group.rank()} << bits_of_index : 0);
    places.resize(places.size() + count);
    std::iota(places.end() - static_cast<std::ptrdiff_t>(count), places.end(), start);
  }
  const std::int64_t given = rows.defined() && rows.dim() > 0 ? rows.size(0) : 0;
  std::string problem;
  if (given != std::ssize(places))
    problem = c10::str("was given ", given, " rows for the ", places.size(), " samples of the last pass");
  if (!origins.is_complete)
    problem = c10::str("covers ", Origins::most_batches_of_stream, " batches of a stream at most");
  if (const auto found = first_finding(problem, group))
    throw Error(c10::str("the loader's gather() on rank ", found->first, " ", found->second));

  // A rank with no rows learns from another what they look like.
  const int holder = all_reduce(given > 0 ? group.rank() : -1, Op::Max, group);
  if (holder < 0) return rows;
  using Form = std::tuple<std::vector<std::int64_t>, at::ScalarType, bool>;
  auto [sizes, dtype, is_on_cpu] = broadcast(
      given > 0 ? Form(rows.sizes().vec(), rows.scalar_type(), rows.is_cpu()) : Form(), group.ranks()[holder], group);
  sizes.front() = 0;
  const at::Tensor all = all_gather(
      given > 0 ? rows : at::empty(sizes, at::TensorOptions(dtype).device(is_on_cpu ? c10::kCPU : device())), group);

  const at::Tensor all_places = all_gather(copy_of(places.data(), places.size() * sizeof places[0], at::kLong), group);
  const auto place_of = [values = all_places.const_data_ptr<std::int64_t>()](std::int64_t row) { return values[row]; };
  std::vector<std::int64_t> order(all_places.numel());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, place_of);
  order.erase(std::ranges::unique(order, {}, place_of).begin(), order.end());
  return all.index_select(0, copy_of(order.data(), order.size() * sizeof order[0], at::kLong).to(all.device()));
}

}  // namespace idist::detail
