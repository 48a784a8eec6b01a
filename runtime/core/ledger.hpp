// The collectives that a rank has called in one group, kept so that ranks can compare them. No effects.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <idist/detail/transport.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace idist::detail {

enum class Verb : std::uint8_t {
  AllReduce,
  Reduce,
  ReduceScatter,
  Broadcast,
  AllGather,
  AllGatherInto,
  Gather,
  Scatter,
  AllToAll,
  Barrier,
  NewGroup,
  OneRankOnly,
  OneRankFirst,
  Initialize,
  Finalize,
  Send,
  Recv,
};

// What all ranks must agree on in one call. Ranks exchange it as plain bytes.
struct Call {
  static constexpr int none = -1;
  static constexpr std::int64_t any_length = -1;

  Verb verb = Verb::Barrier;
  Encoding encoding = Encoding::Tensor;
  std::int8_t dtype = none;
  std::int8_t op = none;
  bool on_gpu = false;
  std::uint8_t axes = 0;
  // A rank of the job: the root, or the peer of a message.
  std::int32_t root = none;
  // The last entry is the product of all axes from there on. For new_group: the size and a hash of the members.
  std::array<std::int64_t, 4> shape{};

  Call& of(at::ScalarType type, c10::IntArrayRef sizes, bool gpu = false);
  Call& with(Op reduction);

  bool operator==(const Call&) const = default;
};

// A call with its position among the group's collectives, from 1. Messages have none.
struct Stamp {
  Call call;
  std::uint64_t number = 0;
};

std::uint64_t mix(std::uint64_t hash, std::uint64_t value);

class Ledger {
 public:
  static constexpr std::size_t capacity = 65536;

  Stamp append(const Call& call);
  // Drops the calls so far, on which the ranks have agreed.
  void settle() { entries_.clear(); }

  std::uint64_t count() const { return count_; }
  std::uint64_t fingerprint() const { return fingerprint_; }

  // The calls from oldest() to count() are still known, each with the fingerprint of all calls up to it.
  std::uint64_t oldest() const { return count_ - entries_.size() + 1; }
  const Call& call_at(std::uint64_t number) const { return entries_.at(number - oldest()).call; }
  std::uint64_t fingerprint_at(std::uint64_t number) const { return entries_.at(number - oldest()).fingerprint; }

 private:
  struct Entry {
    Call call;
    std::uint64_t fingerprint;
  };

  std::deque<Entry> entries_;
  std::uint64_t count_ = 0;
  std::uint64_t fingerprint_ = 0;
};

std::string dtype_name(at::ScalarType dtype);
// "float32[2,3]", "int64 number", "text"
std::string describe_data(Encoding encoding, at::ScalarType dtype, c10::IntArrayRef sizes, bool on_gpu = false);
// "reduce(float32[4096], sum, to rank 0)"
std::string describe(const Call& call);
// "rank 3", "ranks 0-2,5"
std::string describe_ranks(std::span<const int> ranks);
// One line for each distinct call, with the ranks that made it.
std::string describe_calls(std::span<const Call> calls, std::span<const int> ranks);

}  // namespace idist::detail
