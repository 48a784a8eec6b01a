// Holds every kernel that this processor can run to plain scalar arithmetic, on arbitrary bits: NaNs, infinities and
// subnormal numbers included. It needs no library, so it can be built for another processor and run in an emulator.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "runtime/backends/cpu/shm/kernels.hpp"

namespace {

using idist::Op;
using idist::detail::shm::KernelSet;
using Bytes = std::vector<std::byte>;

constexpr int ranks = 3;
// Unaligned, and with a remainder after the widest block.
constexpr std::size_t offset = 1;
constexpr std::size_t count = 4099;

template <class T>
T element(const Bytes& bytes, std::size_t index) {
  T value;
  std::memcpy(static_cast<void*>(&value), bytes.data() + offset + index * sizeof value, sizeof value);
  return value;
}

template <class T>
T combined(T a, T b, Op op) {
  if constexpr (std::is_integral_v<T>) {
    const auto x = static_cast<std::uint64_t>(+a);
    const auto y = static_cast<std::uint64_t>(+b);
    if (op == Op::And || op == Op::Or || op == Op::Xor)
      return static_cast<T>(op == Op::And ? x & y : op == Op::Or ? x | y : x ^ y);
    if (op == Op::Sum || op == Op::Product) return static_cast<T>(op == Op::Sum ? x + y : x * y);
  } else {
    if (std::isnan(a) || std::isnan(b)) return NAN;
    if (op == Op::Product) return a * b;
    if (op == Op::Sum || op == Op::Average) return a + b;
  }
  return op == Op::Min ? std::min(a, b) : std::max(a, b);
}

template <class T, class Wide = T>
int mistakes(const KernelSet& set, c10::ScalarType dtype, Op op) {
  std::mt19937 random(static_cast<unsigned>(dtype));  // NOLINT(bugprone-random-generator-seed)
  std::vector<Bytes> inputs(ranks, Bytes(offset + count * sizeof(T) + 1));
  for (Bytes& input : inputs) std::ranges::generate(input, [&] { return static_cast<std::byte>(random()); });
  Bytes in_place = inputs[1];
  Bytes apart = inputs[1];
  const auto start = [](Bytes& bytes) { return bytes.data() + offset; };
  set.find(dtype, op)(std::array<const std::byte*, ranks>{start(inputs[0]), start(in_place), start(inputs[2])},
                      std::array{start(in_place), start(apart)}, count * sizeof(T), ranks);

  int wrong = in_place != apart || apart.front() != inputs[1].front() || apart.back() != inputs[1].back() ? 1 : 0;
  for (std::size_t i = 0; i < count; ++i) {
    Wide due = element<T>(inputs[0], i);
    for (int rank = 1; rank < ranks; ++rank) due = combined<Wide>(due, element<T>(inputs[rank], i), op);
    if (op == Op::Average) due /= ranks;
    const Wide rounded = static_cast<T>(due);
    const Wide actual = element<T>(apart, i);
    wrong += actual == rounded || (std::isnan(actual) && std::isnan(rounded)) ? 0 : 1;
  }
  if (wrong > 0) std::printf("%d wrong for %s under op %d\n", wrong, c10::toString(dtype), static_cast<int>(op));
  return wrong;
}

}  // namespace

int main() {
  int wrong = 0;
  for (const KernelSet& set : idist::detail::shm::kernel_sets()) {
    std::printf("checking %s\n", set.name.data());  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal
    for (const Op op : {Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average}) {
      wrong += mistakes<float>(set, c10::kFloat, op) + mistakes<double>(set, c10::kDouble, op) +
               mistakes<c10::Half, float>(set, c10::kHalf, op) +
               mistakes<c10::BFloat16, float>(set, c10::kBFloat16, op);
    }
    for (const Op op : {Op::Sum, Op::Product, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor}) {
      wrong += mistakes<std::int8_t>(set, c10::kChar, op) + mistakes<std::uint8_t>(set, c10::kByte, op) +
               mistakes<std::int16_t>(set, c10::kShort, op) + mistakes<std::uint16_t>(set, c10::kUInt16, op) +
               mistakes<std::int32_t>(set, c10::kInt, op) + mistakes<std::uint32_t>(set, c10::kUInt32, op) +
               mistakes<std::int64_t>(set, c10::kLong, op) + mistakes<std::uint64_t>(set, c10::kUInt64, op);
    }
  }
  return wrong == 0 ? 0 : 1;
}
