// The arithmetic is written once, on the compiler's vector types. Each unit's run() inlines it under its own target,
// so no instruction of that unit can leak into code that every processor runs.
#include "runtime/backends/cpu/shm/kernels.hpp"

#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace idist::detail::shm {
namespace {

using Inputs = std::span<const std::byte* const>;
using Outputs = std::span<std::byte* const>;

// Vectors are passed by reference, because by value each unit passes them in its own way.
template <class T, std::size_t count>
using Lanes [[gnu::vector_size(count * sizeof(T))]] = T;

template <class T>
using Wide = std::conditional_t<std::is_class_v<T>, float, T>;

template <std::size_t count>
void load_halves(const std::byte* from, Lanes<float, count>& lanes) {
  for (std::size_t i = 0; i < count; ++i) {
    c10::Half half;
    std::memcpy(&half.x, from + i * sizeof half, sizeof half);
    lanes[i] = half;
  }
}

template <std::size_t count>
void round_to_halves(const Lanes<float, count>& lanes, Lanes<std::uint16_t, count>& bits) {
  for (std::size_t i = 0; i < count; ++i) bits[i] = c10::Half(lanes[i]).x;
}

template <class Unit, class T, std::size_t count>
[[gnu::always_inline]] inline void load(const std::byte* from, Lanes<Wide<T>, count>& lanes) {
  if constexpr (std::is_same_v<T, c10::BFloat16>) {
    Lanes<std::uint16_t, count> bits;
    std::memcpy(&bits, from, sizeof bits);
    const auto wide = __builtin_convertvector(bits, Lanes<std::uint32_t, count>) << 16;
    std::memcpy(&lanes, &wide, sizeof lanes);
  } else if constexpr (!std::is_same_v<T, c10::Half>) {
    std::memcpy(&lanes, from, sizeof lanes);
  } else if constexpr (count == 1) {
    load_halves<1>(from, lanes);
  } else {
    Unit::widen(from, lanes);
  }
}

template <class Unit, class T, std::size_t count>
[[gnu::always_inline]] inline void store(const Lanes<Wide<T>, count>& lanes, std::byte* to) {
  Lanes<std::conditional_t<std::is_class_v<T>, std::uint16_t, T>, count> result{};
  if constexpr (std::is_same_v<T, c10::BFloat16>) {
    Lanes<std::uint32_t, count> bits;
    std::memcpy(&bits, &lanes, sizeof bits);
    // To the nearest, and a tie to even. A NaN could carry into the sign.
    const auto rounded = (bits & 0x7fffffff) > 0x7f800000 ? bits | 0x400000 : bits + 0x7fff + ((bits >> 16) & 1);
    result = __builtin_convertvector(rounded >> 16, decltype(result));
  } else if constexpr (!std::is_same_v<T, c10::Half>) {
    result = lanes;
  } else if constexpr (count == 1) {
    round_to_halves<1>(lanes, result);
  } else {
    Unit::narrow(lanes, result);
  }
  std::memcpy(to, &result, sizeof result);
}

template <Op op, class Vector>
[[gnu::always_inline]] inline void combine(Vector& a, const Vector& b) {
  if constexpr (op == Op::Sum || op == Op::Average) a += b;
  if constexpr (op == Op::Product) a *= b;
  if constexpr (op == Op::And) a &= b;
  if constexpr (op == Op::Or) a |= b;
  if constexpr (op == Op::Xor) a ^= b;
  if constexpr (op == Op::Min) a = b < a ? b : a;
  if constexpr (op == Op::Max) a = b > a ? b : a;
  // A NaN wins, as in torch.minimum.
  if constexpr (op == Op::Min || op == Op::Max) a = b == b ? a : b;  // NOLINT(misc-redundant-expression)
}

// Reduces `depth` vectors of `count` elements, whose loads overlap.
template <class Unit, class T, Op op, std::size_t count, std::size_t depth>
[[gnu::always_inline]] inline void reduce_block(Inputs inputs, Outputs outputs, std::size_t offset, int divisor) {
  constexpr std::size_t stride = count * sizeof(T);
  Lanes<Wide<T>, count> results[depth]{};
#pragma GCC unroll 4
  for (std::size_t i = 0; i < depth; ++i) load<Unit, T, count>(inputs.front() + offset + i * stride, results[i]);
  for (const std::byte* input : inputs.subspan(1)) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < depth; ++i) {
      Lanes<Wide<T>, count> next{};
      load<Unit, T, count>(input + offset + i * stride, next);
      combine<op>(results[i], next);
    }
  }
#pragma GCC unroll 4
  for (std::size_t i = 0; i < depth; ++i) {
    if constexpr (op == Op::Average) results[i] /= static_cast<Wide<T>>(divisor);
  }
  for (std::byte* output : outputs) {
#pragma GCC unroll 4
    for (std::size_t i = 0; i < depth; ++i) store<Unit, T, count>(results[i], output + offset + i * stride);
  }
}

template <class Unit, class T, Op op>
[[gnu::always_inline]] inline void reduce(Inputs inputs, Outputs outputs, std::size_t bytes, int divisor) {
  constexpr std::size_t count = Unit::width / sizeof(Wide<T>);
  constexpr std::size_t depth = 4;
  constexpr std::size_t block = depth * count * sizeof(T);
  // Data beyond the caches arrives sooner if asked for: the processor's own prefetching stops at each page's end.
  constexpr std::size_t ahead = 4096;
  const std::size_t prefetched = bytes > 2 << 20 ? bytes - ahead - block : 0;
  std::size_t offset = 0;
  for (; offset + block <= bytes; offset += block) {
    for (std::size_t line = 0; offset < prefetched && line < block; line += 64) {
      for (const std::byte* input : inputs) __builtin_prefetch(input + offset + ahead + line);
    }
    reduce_block<Unit, T, op, count, depth>(inputs, outputs, offset, divisor);
  }
  for (; offset < bytes; offset += sizeof(T)) reduce_block<Unit, T, op, 1, 1>(inputs, outputs, offset, divisor);
}

// The compiler splits vectors that the processor lacks.
struct Portable {
  static constexpr std::size_t width = 16;

  static void widen(const std::byte* from, Lanes<float, 4>& lanes) { load_halves<4>(from, lanes); }
  static void narrow(const Lanes<float, 4>& lanes, Lanes<std::uint16_t, 4>& bits) { round_to_halves<4>(lanes, bits); }
  template <class T, Op op>
  static void run(Inputs inputs, Outputs outputs, std::size_t bytes, int divisor) {
    reduce<Portable, T, op>(inputs, outputs, bytes, divisor);
  }
};

#if defined(__x86_64__)
struct Avx2 {
  static constexpr std::size_t width = 32;

  [[gnu::target("avx2,f16c")]] static void widen(const std::byte* from, Lanes<float, 8>& lanes) {
    lanes = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from)));
  }
  [[gnu::target("avx2,f16c")]] static void narrow(const Lanes<float, 8>& lanes, Lanes<std::uint16_t, 8>& bits) {
    bits = reinterpret_cast<Lanes<std::uint16_t, 8>>(_mm256_cvtps_ph(lanes, _MM_FROUND_TO_NEAREST_INT));
  }
  template <class T, Op op>
  [[gnu::target("avx2,f16c")]] static void run(Inputs inputs, Outputs outputs, std::size_t bytes, int divisor) {
    reduce<Avx2, T, op>(inputs, outputs, bytes, divisor);
  }
};

struct Avx512 {
  static constexpr std::size_t width = 64;
  static constexpr __mmask16 all = 0xffff;

  [[gnu::target("avx512bw,avx512dq")]] static void widen(const std::byte* from, Lanes<float, 16>& lanes) {
    lanes = _mm512_maskz_cvtph_ps(all, _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from)));
  }
  [[gnu::target("avx512bw,avx512dq")]] static void narrow(const Lanes<float, 16>& lanes,
                                                          Lanes<std::uint16_t, 16>& bits) {
    bits = reinterpret_cast<Lanes<std::uint16_t, 16>>(_mm512_maskz_cvtps_ph(all, lanes, _MM_FROUND_TO_NEAREST_INT));
  }
  template <class T, Op op>
  [[gnu::target("avx512bw,avx512dq")]] static void run(Inputs inputs, Outputs outputs, std::size_t bytes, int divisor) {
    reduce<Avx512, T, op>(inputs, outputs, bytes, divisor);
  }
};
#elif defined(__aarch64__)
struct Neon {
  static constexpr std::size_t width = 16;

  static void widen(const std::byte* from, Lanes<float, 4>& lanes) {
    lanes = vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const std::uint8_t*>(from))));
  }
  static void narrow(const Lanes<float, 4>& lanes, Lanes<std::uint16_t, 4>& bits) {
    bits = vreinterpret_u16_f16(vcvt_f16_f32(lanes));
  }
  template <class T, Op op>
  static void run(Inputs inputs, Outputs outputs, std::size_t bytes, int divisor) {
    reduce<Neon, T, op>(inputs, outputs, bytes, divisor);
  }
};
#endif

template <class Unit, class T>
Kernel for_floats(Op op) {
  if (op == Op::Sum) return Unit::template run<T, Op::Sum>;
  if (op == Op::Average) return Unit::template run<T, Op::Average>;
  if (op == Op::Product) return Unit::template run<T, Op::Product>;
  if (op == Op::Min) return Unit::template run<T, Op::Min>;
  return op == Op::Max ? Unit::template run<T, Op::Max> : nullptr;
}

template <class Unit, class T>
Kernel for_integers(Op op) {
  // Unsigned arithmetic wraps around, and gives the bits that the signed would.
  if (op == Op::Sum) return Unit::template run<std::make_unsigned_t<T>, Op::Sum>;
  if (op == Op::Product) return Unit::template run<std::make_unsigned_t<T>, Op::Product>;
  if (op == Op::Min) return Unit::template run<T, Op::Min>;
  if (op == Op::Max) return Unit::template run<T, Op::Max>;
  if (op == Op::And) return Unit::template run<std::uint8_t, Op::And>;
  if (op == Op::Or) return Unit::template run<std::uint8_t, Op::Or>;
  return op == Op::Xor ? Unit::template run<std::uint8_t, Op::Xor> : nullptr;
}

template <class Unit>
Kernel find(c10::ScalarType dtype, Op op) {
  using Type = c10::ScalarType;
  const bool adds = op == Op::Sum || op == Op::Average;
  switch (dtype) {
    case Type::Float:
      return for_floats<Unit, float>(op);
    case Type::Double:
      return for_floats<Unit, double>(op);
    case Type::Half:
      return for_floats<Unit, c10::Half>(op);
    case Type::BFloat16:
      return for_floats<Unit, c10::BFloat16>(op);
    case Type::ComplexHalf:
      return adds ? for_floats<Unit, c10::Half>(op) : nullptr;
    case Type::ComplexFloat:
      return adds ? for_floats<Unit, float>(op) : nullptr;
    case Type::ComplexDouble:
      return adds ? for_floats<Unit, double>(op) : nullptr;
    case Type::Bool:
      return for_integers<Unit, std::uint8_t>(op == Op::Sum ? Op::Or : op);
    case Type::Char:
      return for_integers<Unit, std::int8_t>(op);
    case Type::Byte:
      return for_integers<Unit, std::uint8_t>(op);
    case Type::Short:
      return for_integers<Unit, std::int16_t>(op);
    case Type::UInt16:
      return for_integers<Unit, std::uint16_t>(op);
    case Type::Int:
      return for_integers<Unit, std::int32_t>(op);
    case Type::UInt32:
      return for_integers<Unit, std::uint32_t>(op);
    case Type::Long:
      return for_integers<Unit, std::int64_t>(op);
    case Type::UInt64:
      return for_integers<Unit, std::uint64_t>(op);
    default:
      return nullptr;
  }
}

std::vector<KernelSet> runnable_sets() {
  std::vector<KernelSet> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
    sets.push_back({"AVX-512", find<Avx512>});
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) sets.push_back({"AVX2", find<Avx2>});
#elif defined(__aarch64__)
  sets.push_back({"NEON", find<Neon>});
#endif
  sets.push_back({"portable", find<Portable>});
  return sets;
}

}  // namespace

std::span<const KernelSet> kernel_sets() {
  // Never destroyed: a job may end in an exit handler.
  static const auto& sets = *new std::vector(runnable_sets());
  return sets;
}

}  // namespace idist::detail::shm
