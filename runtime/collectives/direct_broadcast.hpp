// Broadcasts on a backend that has a DirectPath, where all of them take it. `root` is a position in the group.
#pragma once

#include <algorithm>

#include "runtime/backends/errors.hpp"
#include "runtime/backends/plain.hpp"
#include "runtime/collectives/buffers.hpp"
#include "runtime/collectives/communicator.hpp"

namespace idist::detail {

// A broadcast takes one collective if every member knows the size, and else sends a header first.
class DirectBroadcast {
 public:
  // `buffer` is plain, or undefined on a member that does not know the shape.
  DirectBroadcast(const Communicator& group, ValueType type, const at::Tensor& buffer, int root)
      : call_{.verb = Verb::Broadcast, .encoding = type.encoding, .root = group.ranks()[root]}, root_(root) {
    if (has_known_length() && buffer.defined()) call_.of(buffer.scalar_type(), {buffer.numel()});
  }

  const Call& call() const { return call_; }

  // Returns what it had to allocate, if anything.
  at::Tensor operator()(HostCollectives& host, const at::Tensor& buffer) const {
    if (has_known_length()) {
      try {
        // One that lacks the shape is sure to differ from the root.
        buffer.defined() ? host.broadcast(call_, buffer.data_ptr(), buffer.nbytes(), root_) : host.barrier(call_);
        return {};
      } catch (const Disagreement& disagreement) {
        if (!lack_only_shapes(disagreement.calls)) throw;
      }
    }
    Call call{.verb = Verb::Broadcast, .encoding = call_.encoding, .purpose = call_.purpose, .root = call_.root};
    Header header = buffer.defined() ? Header::of(call.encoding, buffer, false) : Header();
    host.broadcast(call.encoding == Encoding::Tensor ? call : call.of(at::kByte, {}), &header, sizeof header, root_);
    at::Tensor target =
        buffer.defined() ? buffer : allocate(header.elements(), header.dtype, c10::kCPU).view(header.shape());
    host.broadcast(call.of(target.scalar_type(), {target.numel()}), target.data_ptr(), target.nbytes(), root_);
    return target;
  }

 private:
  bool has_known_length() const { return call_.encoding == Encoding::Tensor || call_.encoding == Encoding::Number; }

  bool lack_only_shapes(const std::vector<Call>& calls) const {
    const auto is_alike = [&](const Call& call) {
      return call.verb == Verb::Broadcast && call.encoding == Encoding::Tensor && call.root == call_.root;
    };
    return std::ranges::all_of(calls, is_alike) && std::ranges::count(calls, Call::none, &Call::dtype) > 0;
  }

  Call call_;
  int root_;
};

inline at::Tensor buffer_for(const at::Tensor& tensor, bool is_root) {
  if (!tensor.defined() || is_plain_on_cpu(tensor)) return tensor;
  return (is_root ? flat(tensor, c10::kCPU) : flat_output(tensor, c10::kCPU)).view(tensor.sizes());
}

inline at::Tensor delivered(const at::Tensor& tensor, const at::Tensor& buffer, bool is_root) {
  if (!tensor.defined()) return buffer;
  if (is_root) return tensor;
  return tensor.is_same(buffer) ? overwritten(tensor) : write_back(tensor, buffer);
}

inline at::Tensor broadcast_directly(Communicator& group, ValueType type, const at::Tensor& tensor, int root) {
  const auto send = [&](const at::Tensor& buffer) {
    const DirectBroadcast broadcast(group, type, buffer, root);
    at::Tensor allocated;
    group.run(broadcast.call(), [&](HostCollectives& host) { allocated = broadcast(host, buffer); });
    return buffer.defined() ? buffer : allocated;
  };
  if (is_plain_on_cpu(tensor)) return send(group.rank() == root ? tensor : overwritten(tensor));
  return delivered(tensor, send(buffer_for(tensor, group.rank() == root)), group.rank() == root);
}

inline Work start_direct_broadcast(Communicator& group, ValueType type, const at::Tensor& tensor, int root) {
  const bool is_root = group.rank() == root;
  const auto buffer = std::make_shared<at::Tensor>(buffer_for(tensor, is_root));
  const DirectBroadcast broadcast(group, type, *buffer, root);
  const CallRecord record = group.enter(broadcast.call());
  const Transfer transfer = group.host().post([broadcast, buffer](HostCollectives& host) {
    if (at::Tensor allocated = broadcast(host, *buffer); allocated.defined()) *buffer = std::move(allocated);
  });
  return group.start(record, {transfer}, [=] { return delivered(tensor, *buffer, is_root); });
}

}  // namespace idist::detail
