// What a rank asks of its group in one call, in a form that ranks can compare and people can read. No effects.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <idist/detail/transport.hpp>
#include <idist/op.hpp>
#include <span>
#include <string>
#include <vector>

#include "runtime/backends/describe_ranks.hpp"
#include "runtime/backends/purpose.hpp"

namespace idist::detail {

using Tensors = std::vector<at::Tensor>;

inline std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  // Each step can be undone, so hashes that differ once stay different under equal values.
  hash = (hash ^ value) * 0x9e3779b97f4a7c15 + 1;
  return hash ^ (hash >> 29);
}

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
  Meet,  // The start of a call that has a purpose.
};

inline thread_local Purpose current_purpose = Purpose::None;

// What all ranks must agree on in one call. Ranks exchange it as plain bytes.
struct Call {
  static constexpr int none = -1;
  static constexpr std::int64_t any_length = -1;

  Verb verb = Verb::Barrier;
  Encoding encoding = Encoding::Tensor;
  std::int8_t dtype = none;
  std::int8_t op = none;
  bool on_device = false;  // Whether the data travels in a device's memory, and not in the host's.
  std::uint8_t axes = 0;
  Purpose purpose = current_purpose;
  // A rank of the job: the root, or the peer of a message.
  std::int32_t root = none;
  // The last entry is the product of all axes from there on. For new_group: the size and a hash of the members.
  std::array<std::int64_t, 4> shape{};

  // These are inline because a small collective in shared memory takes only ten times as long as they do.
  Call& of(at::ScalarType type, c10::IntArrayRef sizes, bool is_on_device = false) {
    dtype = static_cast<std::int8_t>(type);
    on_device = is_on_device;
    axes = static_cast<std::uint8_t>(std::min(sizes.size(), shape.size()));
    for (std::size_t axis = 0; axis < axes; ++axis) shape[axis] = sizes[axis];
    for (std::size_t axis = axes; axis < sizes.size(); ++axis) shape.back() *= sizes[axis];
    return *this;
  }
  Call& with(Op reduction) {
    op = static_cast<std::int8_t>(reduction);
    return *this;
  }
  std::uint64_t digest() const {
    const auto byte = [](auto field, int index) {
      return std::uint64_t{static_cast<std::uint8_t>(field)} << 8 * index;
    };
    const auto kind = byte(verb, 0) | byte(encoding, 1) | byte(dtype, 2) | byte(op, 3) | byte(on_device, 4) |
                      byte(axes, 5) | byte(purpose, 6);
    // Two chains, which the processor runs side by side.
    return mix(mix(mix(kind, 0), shape[0]), shape[1]) + 3 * mix(mix(mix(root, 0), shape[2]), shape[3]);
  }

  bool is_message() const { return verb == Verb::Send || verb == Verb::Recv; }
  bool operator==(const Call&) const = default;
};

std::string dtype_name(at::ScalarType dtype);
// "float32[2,3]", "int64 number", "text"
std::string describe_data(Encoding encoding, at::ScalarType dtype, c10::IntArrayRef sizes, bool on_device = false);
// "reduce(float32[4096], sum, to rank 0)", "broadcast(text, from rank 0) in Checkpoint::save"
std::string describe(const Call& call);
// One line for each distinct call, with the ranks that made it.
std::string describe_calls(std::span<const Call> calls, std::span<const int> ranks);

}  // namespace idist::detail
