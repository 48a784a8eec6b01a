// The collectives that move data unchanged, for tensors and for encoded values.
#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <idist/collectives.hpp>
#include <idist/error.hpp>
#include <numeric>

#include "runtime/backends/plain.hpp"
#include "runtime/collectives/buffers.hpp"
#include "runtime/collectives/direct_broadcast.hpp"

namespace idist {
namespace detail {
namespace {

using Counts = std::vector<std::int64_t>;

std::int64_t byte_count(const at::Tensor& tensor) { return static_cast<std::int64_t>(tensor.nbytes()); }

at::Tensor padded(const at::Tensor& bytes, std::int64_t length) {
  if (bytes.numel() == length) return bytes;
  at::Tensor longer = bytes.new_zeros({length});
  longer.narrow(0, 0, bytes.numel()).copy_(bytes);
  return longer;
}

// The call of a collective whose receivers learn the shape from a header.
Call call_with_header(Verb verb, ValueType type, int root = Call::none) {
  Call call{.verb = verb, .encoding = type.encoding, .root = root};
  return type.encoding == Encoding::Tensor ? call : call.of(type.dtype, {});
}

constexpr ValueType any_tensor{Encoding::Tensor, at::kByte};

void require_agreement(Communicator& group, const CallRecord& record, int sender, const Header& header,
                       Encoding encoding, const at::Tensor& expected) {
  const bool on_device = group.channel_for(expected).on_device();
  if (header.fits(encoding, expected) && (!expected.defined() || header.on_device == on_device)) return;
  group.disagree(c10::str("on call #", record.number, ", ", describe(Call{record.call.verb}), ":\n  rank ", sender,
                          " sent ", header.text(), "\n  rank ", group.job_rank(), " expected ",
                          describe(expected, encoding, on_device)));
}

// Returns the position of `src`.
int check_broadcast(const at::Tensor& tensor, int src, const Communicator& group) {
  const int root = group.position_of(src, "src");
  if (is_plain_on_cpu(tensor)) return root;
  const bool is_root = group.rank() == root;
  if (is_root && !tensor.defined()) throw Error(c10::str("broadcast: the source, rank ", src, ", has no value"));
  if (is_root) require_readable(tensor, "broadcast");
  if (!is_root && tensor.defined()) require_writable(tensor, "broadcast");
  return root;
}

Work start_broadcast(ValueType type, const at::Tensor& tensor, int src, bool blocks, Communicator& group) {
  const int root = check_broadcast(tensor, src, group);
  const bool is_root = group.rank() == root;
  if (group.is_local()) return completed(tensor);
  if (group.direct()) return start_direct_broadcast(group, type, tensor, root);
  require_known_shape(group.has_foreign_ranks, type.encoding, tensor, "broadcast");

  Header header =
      tensor.defined() ? Header::of(type.encoding, tensor, group.channel_for(tensor).on_device()) : Header();
  const at::Tensor packed = Header::pack({header});
  const CallRecord record = group.enter(call_with_header(Verb::Broadcast, type, src));
  std::vector<Transfer> transfers;
  if (!group.has_foreign_ranks) transfers.push_back(group.host().broadcast(record.call, packed, root));
  if (!group.has_foreign_ranks && !is_root && (blocks || !tensor.defined())) {
    group.wait(record, transfers.front());
    header = Header::unpack(packed);
    require_agreement(group, record, src, header, type.encoding, tensor);
  }

  const Channel& channel = group.channel(header.on_device);
  const c10::Device memory = channel.memory;
  const at::Tensor target =
      tensor.defined() ? tensor : allocate(header.elements(), header.dtype, memory).view(header.shape());
  const at::Tensor buffer = is_root ? flat(target, memory) : flat_output(target, memory);
  transfers.push_back(channel.broadcast(record.call, as_bytes(buffer), root));
  return group.start(record, std::move(transfers), [=, &group] {
    if (!is_root) require_agreement(group, record, src, Header::unpack(packed), type.encoding, target);
    return is_root ? target : write_back(target, buffer);
  });
}

at::Tensor broadcast_now(ValueType type, const at::Tensor& tensor, int src, Communicator& group) {
  if (group.direct()) return broadcast_directly(group, type, tensor, check_broadcast(tensor, src, group));
  return start_broadcast(type, tensor, src, true, group).wait();
}

// all_gather, or gather if there is a `dst`. Also returns how many rows each member gave.
std::pair<Work, Counts> start_gather(Encoding encoding, const at::Tensor& tensor, std::optional<int> dst,
                                     Communicator& group) {
  const char* name = dst ? "gather" : "all_gather";
  require_readable(tensor, name);
  const int root = dst ? group.position_of(*dst, "dst") : group.rank();
  Counts shape = tensor.dim() == 0 ? Counts{1} : tensor.sizes().vec();
  if (group.is_local()) return {completed(tensor.detach().clone().reshape(shape)), {shape.front()}};
  require_known_shape(group.has_foreign_ranks, encoding, tensor, name);

  const Channel& channel = group.channel_for(tensor);
  const std::int64_t own_rows = std::exchange(shape.front(), Call::any_length);
  Call call{.verb = dst ? Verb::Gather : Verb::AllGather, .encoding = encoding, .root = dst.value_or(Call::none)};
  const auto [record, rows] = group.agree(call.of(tensor.scalar_type(), shape, channel.on_device()), own_rows);

  shape.front() = std::reduce(rows.begin(), rows.end());
  const std::int64_t row_bytes = c10::multiply_integers(shape.begin() + 1, shape.end()) * tensor.element_size();
  const std::int64_t slot = std::ranges::max(rows) * row_bytes;
  const c10::Device memory = channel.memory;
  const at::Tensor input = padded(as_bytes(flat(tensor, memory)), slot);
  if (group.rank() != root) {
    return {group.start(record, {channel.gather(record.call, {}, input, root)}, [] { return at::Tensor(); }), rows};
  }

  const at::Tensor result = allocate(c10::multiply_integers(shape), tensor.scalar_type(), memory);
  const bool is_even = slot * group.size() == byte_count(result);
  const at::Tensor output = is_even ? as_bytes(result) : allocate(slot * group.size(), at::kByte, memory);
  const Tensors slots = output.view({group.size(), slot}).unbind();
  const Transfer transfer =
      dst ? channel.gather(record.call, slots, input, root) : channel.all_gather(record.call, output, input);
  const auto finish = [=, rows = rows, device = tensor.device()] {
    for (std::int64_t member = 0, offset = 0; !is_even && member < std::ssize(rows); ++member) {
      const std::int64_t length = rows[member] * row_bytes;
      as_bytes(result).narrow(0, offset, length).copy_(slots[member].narrow(0, 0, length));
      offset += length;
    }
    return result.view(shape).to(device);
  };
  return {group.start(record, {transfer}, finish), rows};
}

void require_pieces(const Tensors& pieces, const Communicator& group, const char* call) {
  require_one_each(pieces.size(), group.size(), call);
  for (const at::Tensor& piece : pieces) {
    require_readable(piece, call);
    if (piece.scalar_type() != pieces.front().scalar_type()) {
      throw Error(std::string(call) + " takes pieces of one dtype, but was given " +
                  dtype_name(pieces.front().scalar_type()) + " and " + dtype_name(piece.scalar_type()));
    }
  }
}

// A receiver's first piece, if it has any, says where the result goes; among foreign ranks also its shape.
Work start_scatter(ValueType type, const Tensors& pieces, int src, Communicator& group) {
  const int root = group.position_of(src, "src");
  const bool is_root = group.rank() == root;
  if (is_root) require_pieces(pieces, group, "scatter");
  const at::Tensor own = is_root ? pieces[root] : pieces.empty() ? at::Tensor() : pieces.front();
  if (group.is_local()) return completed(is_root ? own.detach().clone() : own);
  require_known_shape(group.has_foreign_ranks, type.encoding, own, "scatter");

  std::int64_t slot = own.defined() ? byte_count(own) : 0;
  std::vector<Header> headers;
  if (is_root) {
    for (const at::Tensor& piece : pieces) slot = std::max(slot, byte_count(piece));
    for (const at::Tensor& piece : pieces) {
      headers.push_back(Header::of(type.encoding, piece, group.channel_for(own).on_device(), slot));
    }
  }
  const CallRecord record = group.enter(call_with_header(Verb::Scatter, type, src));
  Header header = group.has_foreign_ranks ? Header::of(type.encoding, own, false, slot) : Header();
  if (!group.has_foreign_ranks) {
    const at::Tensor packed = Header::pack({header});
    group.wait(record, group.host().scatter(record.call, packed,
                                            is_root ? Header::pack(headers).chunk(group.size()) : Tensors(), root));
    header = Header::unpack(packed);
    require_agreement(group, record, src, header, type.encoding,
                      type.encoding == Encoding::Number ? own : at::Tensor());
  }

  const Channel& channel = group.channel(header.on_device);
  const c10::Device memory = channel.memory;
  const auto as_slot = [&](const at::Tensor& piece) { return padded(as_bytes(flat(piece, memory)), header.note); };
  const Tensors inputs = is_root ? c10::fmap(pieces, as_slot) : Tensors();
  const auto element_size = static_cast<std::int64_t>(c10::elementSize(header.dtype));
  const at::Tensor output = allocate(header.note / element_size, header.dtype, memory);
  return group.start(record, {channel.scatter(record.call, as_bytes(output), inputs, root)}, [=] {
    return output.narrow(0, 0, header.elements()).view(header.shape()).to(own.defined() ? own.device() : memory);
  });
}

Tensors exchange_pieces(Encoding encoding, const Tensors& pieces, Communicator& group) {
  if (!group.is_member()) return pieces;
  require_pieces(pieces, group, "all_to_all");
  const at::Tensor& first = pieces.front();
  if (group.is_local()) return {first.detach().clone()};
  require_known_shape(group.has_foreign_ranks, encoding, first, "all_to_all");

  const Channel& channel = group.channel_for(first);
  const c10::Device memory = channel.memory;
  auto headers = c10::fmap(pieces, [&](const auto& piece) { return Header::of(encoding, piece, channel.on_device()); });
  const Tensors inputs = c10::fmap(pieces, [&](const auto& piece) { return as_bytes(flat(piece, memory)); });
  const Counts input_counts = c10::fmap(pieces, byte_count);
  Call call{.verb = Verb::AllToAll, .encoding = encoding};
  const CallRecord record = group.agree(call.of(first.scalar_type(), {Call::any_length}, channel.on_device())).first;
  const at::Tensor incoming = Header::pack(headers);
  if (!group.has_foreign_ranks) group.wait(record, group.host().all_to_all(record.call, incoming, incoming.clone()));

  Counts elements;
  Counts output_counts;
  for (std::size_t member = 0; member < headers.size(); ++member) {
    headers[member] = Header::unpack(incoming, member);
    elements.push_back(headers[member].elements());
    output_counts.push_back(elements.back() * first.element_size());
  }
  const at::Tensor output = allocate(std::reduce(elements.begin(), elements.end()), first.scalar_type(), memory);
  group.wait(record, channel.all_to_all(record.call, as_bytes(output), at::cat(inputs), output_counts, input_counts));
  Tensors results = output.to(first.device()).split_with_sizes(elements);
  for (std::size_t member = 0; member < results.size(); ++member) {
    results[member] = results[member].view(headers[member].shape());
  }
  return results;
}

}  // namespace

at::Tensor broadcast_value(ValueType type, const at::Tensor& value, int src, const Group& group) {
  Communicator& members = *Access::communicator(group);
  const bool receives = members.is_member() && members.rank() != members.position_of(src, "src");
  return broadcast_now(type, receives ? room_for(type) : value, src, members);
}

Tensors gather_values(ValueType type, const at::Tensor& value, std::optional<int> dst, const Group& group) {
  const auto [work, rows] = start_gather(type.encoding, value, dst, *Access::communicator(group));
  const at::Tensor joined = work.wait();
  return joined.defined() ? joined.split_with_sizes(rows) : Tensors();
}

at::Tensor scatter_values(ValueType type, const Tensors& values, int src, const Group& group) {
  Communicator& members = *Access::communicator(group);
  const bool receives = members.rank() != members.position_of(src, "src");
  return start_scatter(type, receives ? Tensors{room_for(type)} : values, src, members).wait();
}

Tensors all_to_all_values(ValueType type, const Tensors& values, const Group& group) {
  return exchange_pieces(type.encoding, values, *Access::communicator(group));
}

}  // namespace detail

using namespace detail;

at::Tensor broadcast(const at::Tensor& tensor, int src, const Group& group) {
  return broadcast_now(any_tensor, tensor, src, *Access::communicator(group));
}

Work broadcast_async(const at::Tensor& tensor, int src, const Group& group) {
  return start_broadcast(any_tensor, tensor, src, false, *Access::communicator(group));
}

Work all_gather_async(const at::Tensor& tensor, const Group& group) {
  return start_gather(Encoding::Tensor, tensor, std::nullopt, *Access::communicator(group)).first;
}

Work gather_async(const at::Tensor& tensor, int dst, const Group& group) {
  return start_gather(Encoding::Tensor, tensor, dst, *Access::communicator(group)).first;
}

Work scatter_async(const std::vector<at::Tensor>& pieces, int src, const Group& group) {
  return start_scatter(any_tensor, pieces, src, *Access::communicator(group));
}

Work scatter_async(const at::Tensor& tensor, int src, const Group& group) {
  const Communicator& members = *Access::communicator(group);
  if (members.rank() != members.position_of(src, "src")) return scatter_async(std::vector{tensor}, src, group);
  require_shares(tensor, 1, "scatter");
  return scatter_async(tensor.detach().tensor_split(members.size()), src, group);
}

std::vector<at::Tensor> all_to_all(const std::vector<at::Tensor>& pieces, const Group& group) {
  return exchange_pieces(Encoding::Tensor, pieces, *Access::communicator(group));
}

}  // namespace idist
