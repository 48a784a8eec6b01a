#include "runtime/training/checkpoint/word_sums.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace idist::detail {
namespace {

using WordPair [[gnu::vector_size(16)]] = std::uint64_t;
using Line = std::array<std::uint64_t, 8>;

void store_uncached(char* to, WordPair pair) {
#if defined(__x86_64__)
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), reinterpret_cast<__m128i>(pair));
#else
  std::memcpy(to, &pair, sizeof pair);
#endif
}

// Calls `each` with the offset and the value of each pair of words in the whole lines, and returns their length.
std::size_t add_lines(Line& sums, std::span<const char> bytes, auto each) {
  constexpr std::size_t lanes = sizeof(Line) / sizeof(WordPair), read_ahead = 1024;
  const std::size_t length = bytes.size() / sizeof(Line) * sizeof(Line);
  std::array<WordPair, lanes> pairs{};
  for (std::size_t line = 0; line < length; line += sizeof(Line)) {
    __builtin_prefetch(bytes.data() + std::min(line + read_ahead, length));
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      const std::size_t offset = line + lane * sizeof(WordPair);
      WordPair pair;
      std::memcpy(&pair, bytes.data() + offset, sizeof pair);
      pairs[lane] += pair;
      each(offset, pair);
    }
  }
  Line rest{};
  std::ranges::copy(bytes.subspan(length), reinterpret_cast<char*>(rest.data()));
  for (std::size_t word = 0; word < sums.size(); ++word) sums[word] += pairs[word / 2][word % 2] + rest[word];
  return length;
}

}  // namespace

void WordSums::add(std::span<const char> bytes) {
  add_lines(sums_, bytes, [](std::size_t /*offset*/, WordPair /*pair*/) {});
}

void WordSums::add_and_copy(std::span<const char> bytes, char* to) {
  const std::size_t done =
      add_lines(sums_, bytes, [to](std::size_t offset, WordPair pair) { store_uncached(to + offset, pair); });
  std::ranges::copy(bytes.subspan(done), to + done);
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

std::uint64_t WordSums::total() const {
  return std::accumulate(sums_.begin(), sums_.end(), std::uint64_t{0},
                         [](auto all, auto each) { return all * 31 + each; });
}

}  // namespace idist::detail
