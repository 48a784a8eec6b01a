// Without a direct path, a message is a header under the caller's tag, then its payload under a tag that the header
// names. So a receiver checks what is coming before it takes it, and payloads cannot be confused whichever thread asks
// for them first.
#include <future>
#include <idist/error.hpp>
#include <idist/messages.hpp>
#include <thread>

#include "runtime/collectives/direct_messages.hpp"

namespace idist {
namespace detail {
namespace {

// A backend may complete a message only in a blocking wait, so one that the caller does not wait for gets a thread.
Transfer run(std::function<int()> steps, bool blocks) {
  if (blocks) return {std::move(steps), [] { return false; }};
  std::packaged_task<int()> task(std::move(steps));
  const std::shared_future<int> outcome = task.get_future();
  std::thread(std::move(task)).detach();
  return {[outcome] { return outcome.get(); },
          [outcome] { return outcome.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }};
}

int peer_of(const Communicator& group, int job_rank, int tag, const char* argument) {
  const bool is_librarys = tag == library_tag && current_purpose != Purpose::None;
  if (!is_librarys && (tag < 0 || tag > max_tag))
    throw Error(c10::str("tag is ", tag, ", but must be from 0 to ", max_tag));
  if (group.size() == 1) throw Error("a message needs two ranks, and this one is alone in its group");
  if (job_rank == any_rank && std::string_view(argument) == "src") return any_rank;
  const int peer = group.position_of(job_rank, argument);
  if (peer == group.rank()) throw Error(std::string(argument) + " is this rank itself, " + std::to_string(job_rank));
  return peer;
}

CallRecord record_of(Verb verb, Encoding encoding, const at::Tensor& tensor, int peer) {
  Call call{.verb = verb, .encoding = encoding, .root = peer};
  return {tensor.defined() ? call.of(tensor.scalar_type(), tensor.sizes()) : call.of(at::kByte, {})};
}

// A device's backend may ignore tags and match messages in order, so a payload takes it only while both ranks are in
// a blocking call. The sender offers that in the header, and the receiver answers with one byte.
Work start_send(Encoding encoding, const at::Tensor& tensor, int dst, int tag, bool blocks, const Group& handle) {
  Communicator& group = *Access::communicator(handle);
  require_readable(tensor, "send");
  if (!group.is_member()) return completed(tensor);
  const int peer = peer_of(group, dst, tag, "dst");
  require_known_shape(group.has_foreign_ranks, encoding, tensor, "send");

  const Channel& host = group.host();
  const CallRecord record = record_of(Verb::Send, encoding, tensor, dst);
  if (group.direct()) {
    group.enter_message(Verb::Send, peer);
    return send_directly(group, record, tensor, peer, tag, blocks);
  }
  Header header = Header::of(encoding, tensor, blocks && group.channel_for(tensor).on_device());
  const int payload_tag = group.enter_message(Verb::Send, peer);
  header.note = payload_tag;
  std::vector<Transfer> parts;
  if (!group.has_foreign_ranks) parts.push_back(host.send(Header::pack({header}), peer, tag));
  if (header.on_device) {
    const at::Tensor answer = allocate(1, at::kByte, c10::kCPU);
    group.wait(record, host.recv(answer, peer, tags::device_answer));
    header.on_device = answer.item<std::uint8_t>() != 0;
  }
  const Channel& channel = group.channel(header.on_device);
  const at::Tensor payload = as_bytes(flat(tensor, channel.memory));
  parts.push_back(channel.send(payload, peer, group.has_foreign_ranks ? tag : payload_tag));
  const auto steps = [parts] {
    for (const Transfer& part : parts) part.wait();
    return 0;
  };
  return group.start(record, {run(steps, blocks)}, [tensor] { return tensor; });
}

// An undefined `tensor` takes bytes of any length.
Work start_recv(Encoding encoding, const at::Tensor& tensor, int src, int tag, bool blocks, const Group& handle) {
  const std::shared_ptr<Communicator>& group = Access::communicator(handle);
  if (encoding == Encoding::Tensor) require_writable(tensor, "recv");
  if (!group->is_member()) return completed(tensor);
  const int peer = peer_of(*group, src, tag, "src");
  require_known_shape(group->has_foreign_ranks, encoding, tensor, "recv");

  const Channel& host = group->host();
  const Channel& preferred = blocks ? group->channel_for(tensor) : host;
  group->enter_message(Verb::Recv, peer);
  const CallRecord record = record_of(Verb::Recv, encoding, tensor, src);
  if (group->direct()) return start_direct_receive(*group, record, tensor, peer, tag);
  const auto payload = std::make_shared<at::Tensor>();
  std::function<int()> steps;
  if (group->has_foreign_ranks) {
    *payload = flat_output(tensor, c10::kCPU);
    steps = host.recv(as_bytes(*payload), peer, tag).wait;
  } else {
    const at::Tensor packed = Header::pack({Header()});
    steps = [=, arrival = host.recv(packed, peer, tag)] {
      const int sender = arrival.wait();
      const Header header = Header::unpack(packed);
      if (!header.fits(encoding, tensor)) {
        group->disagree(c10::str("on a message with tag ", tag, ":\n  rank ", group->ranks()[sender], " sent ",
                                 header.text(), "\n  rank ", group->job_rank(), " expected ",
                                 describe(tensor, encoding)));
      }
      const Channel& channel = header.on_device ? preferred : host;
      const bool on_device = channel.on_device();
      if (header.on_device) host.send(copy_of(&on_device, 1, at::kByte), sender, tags::device_answer).wait();
      *payload =
          tensor.defined() ? flat_output(tensor, channel.memory) : allocate(header.elements(), header.dtype, c10::kCPU);
      return channel.recv(as_bytes(*payload), sender, static_cast<int>(header.note)).wait();
    };
  }
  return group->start(record, {run(steps, blocks)},
                      [tensor, payload] { return tensor.defined() ? write_back(tensor, *payload) : *payload; });
}

// Returns the tensor and its sender.
std::pair<at::Tensor, int> receive_now(Encoding encoding, const at::Tensor& tensor, int src, int tag,
                                       const Group& handle) {
  Communicator& group = *Access::communicator(handle);
  if (!group.direct() || !is_plain_on_cpu(tensor)) {
    const Work work = start_recv(encoding, tensor, src, tag, true, handle);
    return {work.wait(), work.source()};
  }
  const int peer = peer_of(group, src, tag, "src");
  group.enter_message(Verb::Recv, peer);
  return receive_directly(group, record_of(Verb::Recv, encoding, tensor, src), tensor, peer, tag);
}

}  // namespace

void send_value(ValueType type, const at::Tensor& value, int dst, int tag, const Group& group) {
  start_send(type.encoding, value, dst, tag, true, group).wait();
}

std::pair<at::Tensor, int> recv_value(ValueType type, int src, int tag, const Group& group) {
  return receive_now(type.encoding, room_for(type), src, tag, group);
}

}  // namespace detail

using namespace detail;

void send(const at::Tensor& tensor, int dst, int tag, const Group& group) {
  start_send(Encoding::Tensor, tensor, dst, tag, true, group).wait();
}

Work isend(const at::Tensor& tensor, int dst, int tag, const Group& group) {
  return start_send(Encoding::Tensor, tensor, dst, tag, false, group);
}

int recv(const at::Tensor& tensor, int src, int tag, const Group& group) {
  return receive_now(Encoding::Tensor, tensor, src, tag, group).second;
}

Work irecv(const at::Tensor& tensor, int src, int tag, const Group& group) {
  return start_recv(Encoding::Tensor, tensor, src, tag, false, group);
}

}  // namespace idist
