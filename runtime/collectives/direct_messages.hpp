// Messages on a backend that has a DirectPath. Each carries its encoding and dtype as its label, and needs no header.
#pragma once

#include "runtime/backends/plain.hpp"
#include "runtime/collectives/buffers.hpp"
#include "runtime/collectives/communicator.hpp"

namespace idist::detail {

inline std::uint16_t label_of(Encoding encoding, at::ScalarType dtype) {
  return static_cast<std::uint16_t>(static_cast<unsigned>(encoding) << 8 | static_cast<unsigned>(dtype));
}

// `peer` is a position in the group. Returns the work of a send that does not block.
inline Work send_directly(Communicator& group, const CallRecord& record, const at::Tensor& tensor, int peer, int tag,
                          bool blocks) {
  const at::Tensor copy = is_plain_on_cpu(tensor) ? at::Tensor() : flat(tensor, c10::kCPU);
  const at::Tensor& buffer = copy.defined() ? copy : tensor;
  Message message{{peer, tag, label_of(record.call.encoding, buffer.scalar_type()), buffer.nbytes()},
                  const_cast<void*>(buffer.const_data_ptr())};
  if (!blocks) return group.start(record, {group.host().post(message, {buffer})}, [tensor] { return tensor; });
  group.transfer(record, message);
  return {};
}

// An undefined tensor takes bytes of any length.
class DirectReceive {
 public:
  DirectReceive(Encoding encoding, at::Tensor tensor) : encoding_(encoding), tensor_(std::move(tensor)) {}

  // As Message::place.
  void* place(const Envelope& sent) {
    sent_ = sent;
    if (!fits()) return nullptr;
    if (is_plain_on_cpu(tensor_)) return tensor_.data_ptr();
    const auto elements = static_cast<std::int64_t>(sent.bytes / c10::elementSize(dtype()));
    buffer_ = allocate(elements, dtype(), c10::kCPU);
    return buffer_.data_ptr();
  }

  // Once the message is done.
  at::Tensor finish(Communicator& group) const {
    if (!fits()) {
      const auto elements = static_cast<std::int64_t>(sent_.bytes / c10::elementSize(dtype()));
      group.disagree(c10::str("on a message with tag ", sent_.tag, ":\n  rank ", sender(group), " sent ",
                              describe_data(static_cast<Encoding>(sent_.label >> 8), dtype(), {elements}), "\n  rank ",
                              group.job_rank(), " expected ", describe(tensor_, encoding_)));
    }
    if (!tensor_.defined()) return buffer_;
    return buffer_.defined() ? write_back(tensor_, buffer_) : overwritten(tensor_);
  }

  int sender(const Communicator& group) const { return group.ranks()[sent_.peer]; }

 private:
  at::ScalarType dtype() const { return static_cast<at::ScalarType>(sent_.label & 0xff); }
  bool fits() const {
    if (!tensor_.defined()) return sent_.label == label_of(encoding_, dtype());
    return sent_.label == label_of(encoding_, tensor_.scalar_type()) && sent_.bytes == tensor_.nbytes();
  }

  Encoding encoding_;
  at::Tensor tensor_;
  at::Tensor buffer_;
  Envelope sent_{};
};

// Returns the tensor and its sender.
inline std::pair<at::Tensor, int> receive_directly(Communicator& group, const CallRecord& record,
                                                   const at::Tensor& tensor, int peer, int tag) {
  DirectReceive receive(record.call.encoding, tensor);
  Message message{.envelope = {peer, tag}, .place = [&](const Envelope& sent) { return receive.place(sent); }};
  group.transfer(record, message);
  return {receive.finish(group), receive.sender(group)};
}

inline Work start_direct_receive(Communicator& group, const CallRecord& record, const at::Tensor& tensor, int peer,
                                 int tag) {
  const auto receive = std::make_shared<DirectReceive>(record.call.encoding, tensor);
  const Message message{.envelope = {peer, tag}, .place = [=](const Envelope& sent) { return receive->place(sent); }};
  return group.start(record, {group.host().post(message, {})}, [receive, &group] { return receive->finish(group); });
}

}  // namespace idist::detail
