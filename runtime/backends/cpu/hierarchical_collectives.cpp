#include "runtime/backends/cpu/hierarchical_collectives.hpp"

#include <algorithm>

namespace idist::detail::shm {
namespace {

std::string what_differs(std::span<const Call> calls, std::span<const int> ranks) {
  const bool look_alike = std::ranges::count(calls, calls.front()) == std::ssize(calls);
  return describe_calls(calls, ranks) + (look_alike ? "\n  but with different sizes, or through different APIs" : "");
}

Collective on_buffers(Collective::Kind kind, const void* input, void* output, std::size_t bytes, int root = 0) {
  return {kind, static_cast<const std::byte*>(input), static_cast<std::byte*>(output), bytes, root};
}

// What decides a collective's steps goes into its signature, so that members whose Calls are alike but whose
// buffers are not still disagree.
std::uint64_t signature_of(const Collective& collective, const ReductionBuffers* reduction) {
  std::uint64_t details = static_cast<std::uint64_t>(collective.root) << 24 | collective.kind;
  if (reduction) {
    details |= static_cast<std::uint64_t>(reduction->dtype) << 16 | static_cast<std::uint64_t>(reduction->op) << 8;
  }
  return mix(collective.bytes, details);
}

}  // namespace

HierarchicalCollectives::HierarchicalCollectives(std::unique_ptr<Node> node, const std::shared_ptr<Mesh>& mesh,
                                                 std::vector<int> ranks, std::chrono::milliseconds timeout)
    : wait_policy{timeout}, ranks_(std::move(ranks)), own_(mesh->own()), node_(std::move(node)) {
  if (mesh->topology().nodes() > 1) transport_.emplace(mesh, node_->segment().may_spin());
}

bool HierarchicalCollectives::reduces(c10::ScalarType dtype, Op op, bool across_nodes) {
  // Sums of 16-bit floats could overflow on their way to an average.
  const bool could_overflow = across_nodes && op == Op::Average && c10::elementSize(c10::toRealValueType(dtype)) <= 2;
  return kernel_sets().front().find(dtype, op) && !could_overflow;
}

void HierarchicalCollectives::give_up(const std::string& reason) {
  transport_ ? transport_->give_up(reason) : node_->segment().give_up(reason);
}

void HierarchicalCollectives::perform(const Call& call, const Collective& collective,
                                      const ReductionBuffers* reduction) {
  if (failure_) std::rethrow_exception(failure_);
  std::vector<Call> calls;
  try {
    if (attempt(mix(call.digest(), signature_of(collective, reduction)), collective, reduction)) return;
    calls.resize(ranks_.size());
    attempt(0, on_buffers(Collective::AllGather, &call, calls.data(), sizeof call), nullptr);
  } catch (const std::exception& error) {
    failure_ = std::current_exception();
    give_up(error.what());
    throw;
  }
  throw Disagreement(calls, what_differs(calls, ranks_));
}

bool HierarchicalCollectives::attempt(std::uint64_t signature, const Collective& collective,
                                      const ReductionBuffers* reduction) {
  const OpContext context{signature, wait_policy};
  const auto members = static_cast<int>(ranks_.size());
  const Arithmetic how{reduction ? kernels_.find(reduction->dtype, reduction->op) : nullptr, members};
  if (!transport_) return run_on_node(context, collective, how);

  // A schedule has data under way in all directions at once, so it cannot have the input overwritten just anywhere.
  Collective safe = collective;
  std::vector<std::byte> copy;
  const auto [kind, input, output, bytes, root, outgoing, incoming, has_one_sender] = collective;
  if (kind == Collective::AllGather && !is_apart_or_in_place(output, input, bytes, members, own_)) {
    copy.assign(input, input + bytes);
  } else if (kind == Collective::ReduceScatter && !is_apart_or_in_place(input, output, bytes, members, own_)) {
    copy.assign(input, input + bytes * members);
  }
  if (!copy.empty()) safe.input = copy.data();
  const bool averages = reduction && reduction->op == Op::Average;
  return transport_->run(context, safe, {averages ? kernels_.find(reduction->dtype, Op::Sum) : how.kernel, how});
}

bool HierarchicalCollectives::run_on_node(const OpContext& context, const Collective& collective, Arithmetic how) {
  const auto& [kind, input, output, bytes, root, outgoing, incoming, has_one_sender] = collective;
  switch (kind) {
    case Collective::AllReduce:
    case Collective::Reduce:
      return node_->all_reduce(context, input, output, bytes, how);
    case Collective::ReduceScatter:
      return node_->reduce_scatter(context, input, output, bytes, how);
    case Collective::AllGather:
      return node_->all_gather(context, input, output, bytes);
    case Collective::Broadcast:
      return node_->broadcast(context, output, bytes, root);
    case Collective::Exchange:
      return node_->exchange(context, outgoing, incoming);
    default:
      return node_->barrier(context);
  }
}

void HierarchicalCollectives::barrier(const Call& call) { perform(call, {Collective::Barrier}); }

void HierarchicalCollectives::all_reduce(const Call& call, const ReductionBuffers& own) {
  perform(call, on_buffers(Collective::AllReduce, own.input, own.output, own.bytes), &own);
}

void HierarchicalCollectives::reduce(const Call& call, const ReductionBuffers& own, int root) {
  perform(call, on_buffers(Collective::Reduce, own.input, own_ == root ? own.output : nullptr, own.bytes, root), &own);
}

void HierarchicalCollectives::reduce_scatter(const Call& call, const ReductionBuffers& own) {
  perform(call, on_buffers(Collective::ReduceScatter, own.input, own.output, own.bytes), &own);
}

void HierarchicalCollectives::all_gather(const Call& call, const void* input, void* output, std::size_t bytes) {
  perform(call, on_buffers(Collective::AllGather, input, output, bytes));
}

void HierarchicalCollectives::broadcast(const Call& call, void* data, std::size_t bytes, int root) {
  perform(call, on_buffers(Collective::Broadcast, data, data, bytes, root));
}

void HierarchicalCollectives::exchange(const Call& call, std::span<const Share> outgoing,
                                       std::span<const Share> incoming) {
  perform(call, {.kind = Collective::Exchange,
                 .outgoing = outgoing,
                 .incoming = incoming,
                 .has_one_sender = call.verb == Verb::Scatter});
}

}  // namespace idist::detail::shm
