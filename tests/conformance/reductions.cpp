// The expected results come from plain loops over C++ numbers, which share nothing with the library's arithmetic.
#include <ATen/ops/empty.h>

#include <bit>
#include <complex>
#include <cstring>
#include <idist/collectives.hpp>
#include <numeric>
#include <span>

#include "tests/conformance/suite.hpp"

namespace suite {
namespace {

using idist::Op;
using Tensors = std::vector<at::Tensor>;
using Complex = std::complex<double>;

constexpr std::array ops = {Op::Sum, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor, Op::Average, Op::Adasum};

bool is_integer(at::ScalarType dtype) { return c10::isIntegralType(dtype, /*includeBool=*/true); }

bool has_meaning(Op op, at::ScalarType dtype) {
  if (op == Op::And || op == Op::Or || op == Op::Xor) return is_integer(dtype);
  if (op == Op::Min || op == Op::Max) return !c10::isComplexType(dtype);
  if (op == Op::Adasum) return c10::isFloatingType(dtype);
  return op != Op::Average || dtype != at::kBool;
}

// Integers take their whole range, so that sums wrap and the top bit matters. Floating point takes small whole
// numbers, which every format holds exactly.
at::Tensor input_of(int participant, Op op, at::ScalarType dtype, const Shape& shape) {
  if (op == Op::Average && dtype == at::kLong) return noise(at::kInt, shape, participant).to(dtype).mul(1000);
  if (op == Op::Average && dtype == at::kUInt64) return noise(at::kUInt32, shape, participant).to(dtype);
  if (is_integer(dtype)) return noise(dtype, shape, participant);
  const auto small = [&](int seed) { return noise(at::kByte, shape, seed).remainder(7).to(at::kDouble).sub(3); };
  if (!c10::isComplexType(dtype)) return small(participant).to(dtype);
  return small(participant).add(small(participant + 100).mul(c10::complex<double>(0, 1))).to(dtype);
}

at::Tensor reduce_integers(const Tensors& inputs, Op op) {
  const at::ScalarType dtype = inputs.front().scalar_type();
  const std::size_t width = c10::elementSize(dtype);
  const bool is_signed = dtype == at::kChar || dtype == at::kShort || dtype == at::kInt || dtype == at::kLong;
  at::Tensor result = at::empty(inputs.front().sizes(), dtype);
  for (std::size_t offset = 0; offset < result.nbytes(); offset += width) {
    std::optional<std::uint64_t> total;
    for (const at::Tensor& input : inputs) {
      std::uint64_t x = 0;
      std::memcpy(&x, static_cast<const char*>(input.const_data_ptr()) + offset, width);
      if (const std::uint64_t top = 1ULL << (8 * width - 1); is_signed) x = (x ^ top) - top;
      const std::uint64_t y = total.value_or(0);
      const bool is_less = is_signed ? static_cast<std::int64_t>(x) < static_cast<std::int64_t>(y) : x < y;
      const std::array results = {y + x, y * x, is_less ? x : y, is_less ? y : x, y & x, y | x, y ^ x, y + x};
      total = total ? results.at(static_cast<std::size_t>(op)) : x;
    }
    if (op == Op::Average) total = static_cast<std::int64_t>(*total) / std::ssize(inputs);
    if (dtype == at::kBool) total = *total != 0;
    std::memcpy(static_cast<char*>(result.data_ptr()) + offset, &*total, width);
  }
  return result;
}

using Vector = std::vector<Complex>;

Vector adasum(std::span<const Vector> vectors) {
  if (vectors.size() == 1) return vectors.front();
  const std::size_t half = std::bit_floor(vectors.size() - 1);
  Vector a = adasum(vectors.first(half));
  const Vector b = adasum(vectors.subspan(half));
  const auto dot = [](const Vector& x, const Vector& y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), Complex()).real();
  };
  const auto weight = [&](const Vector& x) { return dot(x, x) == 0 ? 1 : 1 - dot(a, b) / (2 * dot(x, x)); };
  const double of_a = weight(a);
  const double of_b = weight(b);
  for (std::size_t i = 0; i < a.size(); ++i) a[i] = of_a * a[i] + of_b * b[i];
  return a;
}

Vector numbers_in(const at::Tensor& tensor) {
  const at::Tensor wide = tensor.detach().cpu().to(at::kComplexDouble).resolve_conj().contiguous();
  const auto* first = static_cast<const Complex*>(wide.const_data_ptr());
  return {first, first + wide.numel()};
}

at::Tensor reduce_floats(const Tensors& inputs, Op op) {
  std::vector<Vector> vectors;
  for (const at::Tensor& input : inputs) vectors.push_back(numbers_in(input));
  Vector total = op == Op::Adasum ? adasum(vectors) : vectors.front();
  for (std::size_t i = 0; op != Op::Adasum && i < total.size(); ++i) {
    for (const Vector& other : std::span(vectors).subspan(1)) {
      if (op == Op::Sum || op == Op::Average) total[i] += other[i];
      if (op == Op::Product) total[i] *= other[i];
      if ((op == Op::Min || op == Op::Max) && (other[i].real() < total[i].real()) == (op == Op::Min))
        total[i] = other[i];
    }
    if (op == Op::Average) total[i] /= static_cast<double>(inputs.size());
  }
  at::Tensor result = at::empty(inputs.front().sizes(), at::kComplexDouble);
  std::ranges::copy(total, static_cast<Complex*>(result.data_ptr()));
  return result;
}

// Exact for integers. Floating point may be off by the roundings of its format.
void expect_result(const at::Tensor& actual, const at::Tensor& expected, at::ScalarType dtype,
                   Here here = Here::current()) {
  if (is_integer(dtype)) return expect_same(actual, expected, here);
  expect(actual.scalar_type() == dtype && actual.sizes() == expected.sizes(), here);
  const std::size_t width = c10::elementSize(c10::toRealValueType(dtype));
  const double tolerance = width == 1 ? 0.126 : width == 2 ? 0.008 : width == 4 ? 1e-6 : 1e-14;
  const auto is_close = [&](Complex x, Complex y) { return std::abs(x - y) <= tolerance * (std::abs(y) + 0.5); };
  expect(std::ranges::equal(numbers_in(actual), numbers_in(expected), is_close), here);
}

void check_one(const Stage& stage, Op op, at::ScalarType dtype, const Form& form) {
  const idist::Group& group = stage.group;
  Tensors inputs;
  for (const int rank : group.ranks()) inputs.push_back(input_of(rank, op, dtype, form.shape));
  const at::Tensor own = inputs[group.rank()];
  const auto fresh = [&] { return arrange(own, form.memory, stage.device); };
  if (!has_meaning(op, dtype)) return expect_error([&] { idist::all_reduce(fresh(), op, group); }, "is not defined");
  const at::Tensor expected = is_integer(dtype) ? reduce_integers(inputs, op) : reduce_floats(inputs, op);

  // The three are under way together.
  const at::Tensor everywhere = fresh();
  const at::Tensor on_last = fresh();
  const at::Tensor untouched = fresh();
  const idist::Work first = idist::all_reduce_async(everywhere, op, group);
  const idist::Work second = idist::reduce_async(on_last, group.ranks().back(), op, group);
  if (own.dim() > 0) {
    const std::int64_t rows = own.size(0) / group.size();
    expect_result(idist::reduce_scatter(untouched, op, group), expected.narrow(0, group.rank() * rows, rows), dtype);
    expect_same(untouched, own);
  }
  expect(second.wait().is_same(on_last) && first.wait().is_same(everywhere));
  expect_result(everywhere, expected, dtype);
  if (group.rank() == group.size() - 1) {
    expect_result(on_last, expected, dtype);
  } else {
    expect_same(on_last, own);
  }
}

void check_lists(const Stage& stage, Op op, at::ScalarType dtype) {
  const idist::Group& group = stage.group;
  Tensors inputs;
  for (int participant = 0; participant < 2 * group.size(); ++participant) {
    inputs.push_back(input_of(participant, op, dtype, {5}));
  }
  const at::Tensor expected = is_integer(dtype) ? reduce_integers(inputs, op) : reduce_floats(inputs, op);
  const Tensors own(inputs.begin() + 2L * group.rank(), inputs.begin() + 2L * group.rank() + 2);
  const auto fresh = [&] {
    return Tensors{arrange(own[0], Memory::Contiguous, stage.device), arrange(own[1], Memory::WithGaps, stage.device)};
  };
  for (const at::Tensor& tensor : idist::all_reduce(fresh(), op, group)) expect_result(tensor, expected, dtype);
  const Tensors reduced = idist::reduce(fresh(), group.ranks().front(), op, group);
  if (group.rank() == 0) expect_result(reduced[0], expected, dtype);
  if (group.rank() != 0) expect_same(reduced[0], own[0]);
  expect_same(reduced[1], own[1]);
}

}  // namespace

void check_reductions(const Stage& stage) {
  for (const Op op : ops) {
    try {
      for_each_tensor(stage, [&](at::ScalarType dtype, const Form& form) { check_one(stage, op, dtype, form); });
      for (const at::ScalarType dtype : {at::kBool, at::kUInt64, at::kFloat}) {
        if (has_meaning(op, dtype)) check_lists(stage, op, dtype);
      }
    } catch (const std::exception& error) {
      throw std::logic_error(error.what() + (" under " + std::string(idist::Reduction(op).name())));
    }
  }

  // The sum of these is beyond float16.
  const at::Tensor large = floats({60000}).to(stage.device, at::kHalf);
  expect_same(idist::all_reduce(large, "MEAN", stage.group), floats({60000}).to(at::kHalf));

  // Large enough for a backend to cut into pieces; and all replicas must get the same bits.
  const at::Tensor rough = noise(at::kInt, {300'001}, stage.group.rank()).to(stage.device, at::kFloat).div(7);
  const at::Tensor replicas = idist::all_gather(idist::all_reduce(rough, stage.group).unsqueeze(0), stage.group);
  for (const at::Tensor& replica : replicas.unbind()) expect_same(replica, rough);
}

}  // namespace suite
