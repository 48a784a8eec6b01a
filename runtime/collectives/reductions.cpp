// all_reduce, reduce and reduce_scatter, with the same results on every backend: what one lacks is made up here.
#include <ATen/EmptyTensor.h>
#include <ATen/core/functional.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_real.h>

#include <idist/collectives.hpp>
#include <idist/error.hpp>
#include <limits>

#include "runtime/backends/plain.hpp"
#include "runtime/collectives/buffers.hpp"
#include "runtime/collectives/communicator.hpp"

namespace idist {
namespace detail {
namespace {

bool is_bitwise(Op op) { return op == Op::And || op == Op::Or || op == Op::Xor; }

void require_defined(Op op, at::ScalarType dtype, const char* call) {
  const bool is_integer = c10::isIntegralType(dtype, /*includeBool=*/false);
  const bool is_real = c10::isFloatingType(dtype);
  const bool is_complex = c10::isComplexType(dtype);
  const bool is_bool = dtype == at::kBool;
  bool is_defined = is_integer || is_real || is_complex || is_bool;
  if (is_bitwise(op)) is_defined = is_integer || is_bool;
  if (op == Op::Min || op == Op::Max) is_defined = is_defined && !is_complex;
  if (op == Op::Average) is_defined = is_defined && !is_bool;
  if (op == Op::Adasum) is_defined = is_real;
  if (!is_defined) throw Error(c10::str(call, ": ", Reduction(op).name(), " is not defined for ", dtype_name(dtype)));
}

// A reduction as an operation and a dtype that the backend has, with the conversions before and after.
class ReductionPlan {
 public:
  ReductionPlan(Op asked, at::ScalarType dtype, const Capabilities& backend, bool is_list, bool is_native)
      : op(asked), dtype_(dtype), wire_(dtype) {
    if (is_native) return;
    if (dtype == at::kBool) {
      wire_ = at::kByte;
      // A sum of bytes keeps its parity when it wraps around.
      op = asked == Op::Xor ? Op::Sum : asked == Op::Sum || asked == Op::Or || asked == Op::Max ? Op::Max : Op::Min;
    } else if (c10::isIntegralType(dtype, /*includeBool=*/false)) {
      if (dtype == at::kShort || dtype == at::kUInt16) wire_ = at::kInt;
      if (dtype == at::kUInt32 || dtype == at::kUInt64 || asked == Op::Average) wire_ = at::kLong;
    } else if (dtype == at::kComplexHalf) {
      wire_ = at::kComplexFloat;
    } else if (c10::elementSize(dtype) == 1) {
      wire_ = at::kFloat;
    }
    const bool backend_averages = backend.averages_floats && !is_list && c10::isFloatingType(wire_);
    if (asked == Op::Average && !backend_averages) {
      divides_ = true;
      op = Op::Sum;
      if (wire_ == at::kHalf || wire_ == at::kBFloat16) wire_ = at::kFloat;
    }
    folds_locally = op == Op::Adasum || (op == Op::Product && c10::isComplexType(wire_)) ||
                    (is_bitwise(op) && !backend.has_bitwise_ops);
  }

  at::Tensor encode(const at::Tensor& flat) const {
    return is_unsigned_as_signed() ? keep_order(flat.view(at::kLong)) : flat.to(wire_);
  }

  at::Tensor decode(at::Tensor wire, std::int64_t participants) const {
    if (divides_) wire = wire_ == at::kLong ? wire.div_(participants, "trunc") : wire.div_(participants);
    if (dtype_ == at::kBool && wire_ != at::kBool) wire = wire.bitwise_and(1);
    return is_unsigned_as_signed() ? keep_order(wire).view(at::kUInt64) : wire.to(dtype_);
  }

  // Combines neighbours, then neighbouring results, and so on. Adasum is defined by that order.
  at::Tensor fold(Tensors parts) const {
    for (std::size_t step = 1; step < parts.size(); step *= 2) {
      for (std::size_t i = 0; i + step < parts.size(); i += 2 * step) parts[i] = combine(parts[i], parts[i + step]);
    }
    return parts.front();
  }

  Op op;
  // The backend cannot do it, so every rank gathers all contributions.
  bool folds_locally = false;

 private:
  bool is_unsigned_as_signed() const { return dtype_ == at::kUInt64 && wire_ == at::kLong; }

  // Flipping the top bit maps the order of unsigned numbers onto that of signed ones, and back.
  at::Tensor keep_order(const at::Tensor& bits) const {
    return op == Op::Min || op == Op::Max ? bits.bitwise_xor(std::numeric_limits<std::int64_t>::min()) : bits;
  }

  at::Tensor combine(const at::Tensor& a, const at::Tensor& b) const {
    if (op == Op::Sum) return a.add(b);
    if (op == Op::Product) return a.mul(b);
    if (op == Op::Min) return a.minimum(b);
    if (op == Op::Max) return a.maximum(b);
    if (op == Op::And) return a.bitwise_and(b);
    if (op == Op::Or) return a.bitwise_or(b);
    if (op == Op::Xor) return a.bitwise_xor(b);
    const at::Tensor x = a.to(at::kDouble);
    const at::Tensor y = b.to(at::kDouble);
    const at::Tensor half_overlap = x.dot(y).div(2);
    const auto kept = [&](const at::Tensor& v) {
      return v.sub(v.mul(half_overlap.div(v.dot(v).clamp_min(std::numeric_limits<double>::min()))));
    };
    return kept(x).add(kept(y));
  }

  at::ScalarType dtype_;
  at::ScalarType wire_;
  bool divides_ = false;
};

at::Tensor as_real(const at::Tensor& wire) {
  return wire.is_complex() ? at::view_as_real(wire).view({2 * wire.numel()}) : wire;
}

// Reduces the `tensors` of all members. `deliver` gets the flat result: nothing off the root of a reduce, and this
// member's share for reduce_scatter.
Work start_reduction(Communicator& group, Call call, const Tensors& tensors, Op op,
                     const std::function<at::Tensor(const at::Tensor&)>& deliver) {
  const at::Tensor& first = tensors.front();
  const Channel& channel = group.channel_for(first);
  const Capabilities& backend = channel.capabilities();
  const std::int64_t count = std::ssize(tensors);
  const std::int64_t elements = first.numel();
  const bool is_native = count == 1 && !channel.on_device() && group.reduces_natively(first.scalar_type(), op);
  const ReductionPlan plan(op, first.scalar_type(), backend, count > 1, is_native);
  const c10::Device memory = group.is_local() ? first.device() : channel.memory;
  const Tensors parts = c10::fmap(tensors, [&](const at::Tensor& tensor) { return plan.encode(flat(tensor, memory)); });
  if (group.is_local()) return completed(deliver(plan.decode(plan.fold(parts), count)));

  const bool scatters = call.verb == Verb::ReduceScatter;
  const bool gets_result = call.verb != Verb::Reduce || call.root == group.job_rank();
  const std::int64_t share = scatters ? elements / group.size() : elements;
  const std::int64_t participants = count * group.size();
  call.with(op).of(first.scalar_type(), count > 1 ? std::vector{count, elements} : std::vector{elements},
                   channel.on_device());
  const CallRecord record = group.enter(call);

  at::Tensor buffer;
  Transfer transfer;
  const auto for_channel = [&](const at::Tensor& wire) { return is_native ? wire : as_real(wire); };
  if (plan.folds_locally) {
    buffer = allocate(participants * elements, parts.front().scalar_type(), memory);
    transfer = channel.all_gather(call, as_bytes(buffer), as_bytes(count > 1 ? at::cat(parts) : parts.front()));
  } else if (scatters && backend.has_reduce_scatter) {
    buffer = allocate(share, parts.front().scalar_type(), memory);
    transfer = channel.reduce_scatter(call, for_channel(buffer), for_channel(parts.front()), plan.op);
  } else {
    buffer = plan.fold(parts);
    const bool needs_copy = scatters || (!gets_result && backend.overwrites_inputs);
    if (needs_copy && buffer.is_alias_of(first)) buffer = buffer.clone();
    transfer = call.verb == Verb::Reduce
                   ? channel.reduce(call, for_channel(buffer), group.position_of(call.root, "dst"), plan.op)
                   : channel.all_reduce(call, for_channel(buffer), plan.op);
  }
  return group.start(record, {transfer}, [=, rank = group.rank()] {
    if (!gets_result) return deliver({});
    at::Tensor result = plan.folds_locally ? plan.fold(buffer.view({participants, elements}).unbind()) : buffer;
    if (result.numel() > share) result = result.narrow(0, rank * share, share).clone();
    return deliver(plan.decode(result, participants));
  });
}

// all_reduce, or reduce if there is a `dst`.
Work reduce_in_place(const Tensors& tensors, std::optional<int> dst, Op op, const Group& group) {
  const char* name = dst ? "reduce" : "all_reduce";
  Communicator& members = *Access::communicator(group);
  require_alike(tensors, name);
  for (const at::Tensor& tensor : tensors) require_writable(tensor, name);
  require_defined(op, tensors.front().scalar_type(), name);
  if (dst) members.position_of(*dst, "dst");
  if (members.is_local() && (tensors.size() == 1 || !members.is_member())) return completed(tensors.front());

  const Call call{.verb = dst ? Verb::Reduce : Verb::AllReduce, .root = dst.value_or(Call::none)};
  return start_reduction(members, call, tensors, op, [tensors, dst](const at::Tensor& result) {
    const std::size_t targets = !result.defined() ? 0 : dst ? 1 : tensors.size();
    for (std::size_t i = 0; i < targets; ++i) write_back(tensors[i], result);
    return tensors.front();
  });
}

}  // namespace

at::Tensor reduce_scatter_numbers(const Tensors& numbers, Reduction op, const Group& group) {
  require_one_each(numbers.size(), group.size(), "reduce_scatter");
  return reduce_scatter(at::cat(numbers), op, group);
}

}  // namespace detail

using namespace detail;

Work all_reduce_async(const at::Tensor& tensor, Reduction op, const Group& group) {
  return reduce_in_place({tensor}, std::nullopt, op.op(), group);
}

Work reduce_async(const at::Tensor& tensor, int dst, Reduction op, const Group& group) {
  return reduce_in_place({tensor}, dst, op.op(), group);
}

Work reduce_scatter_async(const at::Tensor& tensor, Reduction op, const Group& group) {
  Communicator& members = *Access::communicator(group);
  require_shares(tensor, members.is_member() ? members.size() : 1, "reduce_scatter");
  require_defined(op.op(), tensor.scalar_type(), "reduce_scatter");
  if (members.is_local()) return completed(tensor.detach().clone());
  std::vector<std::int64_t> shape = tensor.sizes().vec();
  shape.front() /= members.size();
  return start_reduction(members, {.verb = Verb::ReduceScatter}, {tensor}, op.op(),
                         [shape, tensor](const at::Tensor& share) { return share.view(shape).to(tensor.device()); });
}

Work reduce_scatter_into_async(const at::Tensor& output, const at::Tensor& tensor, Reduction op, const Group& group) {
  Communicator& members = *Access::communicator(group);
  require_readable(tensor, "reduce_scatter_into");
  if (!members.is_member()) return completed(tensor);
  require_writable(output, "reduce_scatter_into");
  require_defined(op.op(), tensor.scalar_type(), "reduce_scatter_into");
  if (output.scalar_type() != tensor.scalar_type() || output.numel() * members.size() != tensor.numel()) {
    throw Error(c10::str("reduce_scatter_into cannot cut ", describe(tensor), " into ", members.size(), " times ",
                         describe(output)));
  }
  if (members.is_local()) return completed(write_back(output, flat(tensor, tensor.device())));
  return start_reduction(members, {.verb = Verb::ReduceScatter}, {tensor}, op.op(),
                         [output](const at::Tensor& share) { return write_back(output, share); });
}

at::Tensor reduce_scatter(const at::Tensor& tensor, Reduction op, const Group& group) {
  Communicator& members = *Access::communicator(group);
  if (!members.direct() || !is_plain_on_cpu(tensor)) return reduce_scatter_async(tensor, op, group).wait();
  require_shares(tensor, members.size(), "reduce_scatter");
  require_defined(op.op(), tensor.scalar_type(), "reduce_scatter");
  at::DimVector shape(tensor.sizes());
  shape.front() /= members.size();
  return reduce_scatter_into(at::detail::empty_cpu(shape, tensor.scalar_type()), tensor, op, group);
}

std::vector<at::Tensor> all_reduce(const std::vector<at::Tensor>& tensors, Reduction op, const Group& group) {
  reduce_in_place(tensors, std::nullopt, op.op(), group).wait();
  return tensors;
}

std::vector<at::Tensor> reduce(const std::vector<at::Tensor>& tensors, int dst, Reduction op, const Group& group) {
  reduce_in_place(tensors, dst, op.op(), group).wait();
  return tensors;
}

}  // namespace idist
