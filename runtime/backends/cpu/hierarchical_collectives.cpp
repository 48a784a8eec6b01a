#include "runtime/backends/cpu/hierarchical_collectives.hpp"

#include <algorithm>

#include "runtime/backends/cpu/shm/neighbours.hpp"

namespace idist::detail::shm {
namespace {

std::string what_differs(std::span<const Call> calls, std::span<const int> ranks) {
  const bool look_alike = std::ranges::count(calls, calls.front()) == std::ssize(calls);
  return describe_calls(calls, ranks) + (look_alike ? "\n  but with different sizes, or through different APIs" : "");
}

const std::byte* bytes_at(const void* address) { return static_cast<const std::byte*>(address); }
std::byte* bytes_at(void* address) { return static_cast<std::byte*>(address); }

// What decides a collective's steps goes into its signature, so that members whose Calls are alike but whose
// buffers are not still disagree.
enum class Algorithm : std::uint8_t { Barrier, AllReduce, ReduceScatter, AllGather, Broadcast };

std::uint64_t signature_of(Algorithm algorithm, std::size_t bytes, std::uint64_t detail = 0) {
  return mix(bytes, detail << 8 | static_cast<std::uint8_t>(algorithm));
}

std::uint64_t signature_of(Algorithm algorithm, const ReductionBuffers& own) {
  return signature_of(algorithm, own.bytes,
                      static_cast<std::uint64_t>(own.dtype) << 8 | static_cast<std::uint8_t>(own.op));
}

}  // namespace

HierarchicalCollectives::HierarchicalCollectives(std::shared_ptr<c10d::Backend> gloo, std::vector<int> ranks, int own,
                                                 const ConnectLeaders& connect, std::chrono::milliseconds timeout)
    : wait_policy{timeout}, everyone_(std::move(gloo), timeout), ranks_(std::move(ranks)), own_(own) {
  Neighbourhood found =
      meet_neighbours(ranks_, own_, std::bind_front(&InterNodeTransport::all_gather, &everyone_), timeout);
  node_ = std::move(found.node);
  int nodes = 0;
  for (const int leader : found.leaders)
    node_of_.push_back(leader == std::ssize(node_of_) ? nodes++ : node_of_[leader]);
  if (nodes > 1 && node_->own() == 0) leaders_.emplace(connect(node_of_[own_], nodes), timeout);
}

bool HierarchicalCollectives::reduces(c10::ScalarType dtype, Op op, bool across_nodes) {
  if (!kernel_sets().front().find(dtype, op)) return false;
  // Sums of 16-bit floats could overflow on their way to an average.
  return !across_nodes ||
         InterNodeTransport::reduces(dtype, op == Op::Average && c10::elementSize(dtype) > 2 ? Op::Sum : op);
}

Arithmetic HierarchicalCollectives::arithmetic(c10::ScalarType dtype, Op op) const {
  return {kernels_.find(dtype, op), static_cast<int>(ranks_.size())};
}

// On one node, `within` compares the calls in its first step. Across nodes that takes steps of its own.
template <class Within, class Across>
void HierarchicalCollectives::perform(const Call& call, std::uint64_t signature, const Within& within,
                                      const Across& across) {
  if (failure_) std::rethrow_exception(failure_);
  std::vector<Call> calls;
  try {
    const OpContext context{mix(call.digest(), signature), wait_policy};
    if (!spans_nodes()) {
      if (within(context)) return;
    } else if (agrees_across_nodes(context)) {
      return across(context);
    }
    calls = gather_calls(call);
  } catch (const std::exception& error) {
    failure_ = std::current_exception();
    give_up(error.what());
    leaders_.reset();
    throw;
  }
  throw Disagreement(calls, what_differs(calls, ranks_));
}

bool HierarchicalCollectives::agrees_across_nodes(const OpContext& context) {
  if (wait_policy.observer) wait_policy.observer->on_long_wait();
  bool agreed = node_->barrier(context);
  everyone_.timeout = wait_policy.timeout;
  if (leaders_) leaders_->timeout = wait_policy.timeout;
  if (leaders_) agreed = leaders_->agrees(context.signature, agreed);
  broadcast_from_leader(&agreed, sizeof agreed);
  return agreed;
}

void HierarchicalCollectives::broadcast_from_leader(void* data, std::size_t bytes) {
  // A leader that waits in vain knows for whom, so it is left to time out first.
  constexpr std::chrono::seconds head_start(1);
  const WaitPolicy longer{std::min(wait_policy.timeout, std::chrono::milliseconds::max() - head_start) + head_start};
  node_->broadcast({0, longer}, bytes_at(data), bytes, 0);
}

std::vector<Call> HierarchicalCollectives::gather_calls(const Call& own) {
  std::vector<Call> calls(ranks_.size());
  if (spans_nodes()) {
    everyone_.all_gather(&own, calls.data(), sizeof own);
  } else {
    node_->all_gather({0, wait_policy}, bytes_at(static_cast<const void*>(&own)), bytes_at(calls.data()), sizeof own);
  }
  return calls;
}

void HierarchicalCollectives::barrier(const Call& call) {
  perform(
      call, signature_of(Algorithm::Barrier, 0), [&](const OpContext& context) { return node_->barrier(context); },
      [](const OpContext&) {});
}

void HierarchicalCollectives::reduce_across_nodes(const OpContext& context, const ReductionBuffers& own) {
  const Op op = own.op == Op::Average ? Op::Sum : own.op;
  std::byte* result = bytes_at(own.output);
  node_->all_reduce(context, bytes_at(own.input), result, own.bytes, arithmetic(own.dtype, op));
  if (leaders_) leaders_->all_reduce(result, own.bytes, own.dtype, op);
  if (leaders_ && own.op == Op::Average) {
    const Arithmetic how = arithmetic(own.dtype, own.op);
    how.kernel(std::array<const std::byte*, 1>{result}, std::array{result}, own.bytes, how.divisor);
  }
  broadcast_from_leader(result, own.bytes);
}

void HierarchicalCollectives::all_reduce(const Call& call, const ReductionBuffers& own) {
  const auto within = [&](const OpContext& context) {
    return node_->all_reduce(context, bytes_at(own.input), bytes_at(own.output), own.bytes,
                             arithmetic(own.dtype, own.op));
  };
  perform(call, signature_of(Algorithm::AllReduce, own), within, [&](const OpContext& context) {
    std::vector<std::byte> spare(own.output ? 0 : own.bytes);
    reduce_across_nodes(context, {own.input, own.output ? own.output : spare.data(), own.bytes, own.dtype, own.op});
  });
}

void HierarchicalCollectives::reduce_scatter(const Call& call, const ReductionBuffers& own) {
  const auto within = [&](const OpContext& context) {
    return node_->reduce_scatter(context, bytes_at(own.input), bytes_at(own.output), own.bytes,
                                 arithmetic(own.dtype, own.op));
  };
  perform(call, signature_of(Algorithm::ReduceScatter, own), within, [&](const OpContext& context) {
    std::vector<std::byte> whole(own.bytes * ranks_.size());
    reduce_across_nodes(context, {own.input, whole.data(), whole.size(), own.dtype, own.op});
    std::copy_n(whole.data() + own.bytes * own_, own.bytes, bytes_at(own.output));
  });
}

void HierarchicalCollectives::all_gather(const Call& call, const void* input, void* output, std::size_t bytes) {
  const auto within = [&](const OpContext& context) {
    return node_->all_gather(context, bytes_at(input), bytes_at(output), bytes);
  };
  perform(call, signature_of(Algorithm::AllGather, bytes), within,
          [&](const OpContext&) { everyone_.all_gather(input, output, bytes); });
}

void HierarchicalCollectives::broadcast(const Call& call, void* data, std::size_t bytes, int root) {
  const auto within = [&](const OpContext& context) { return node_->broadcast(context, bytes_at(data), bytes, root); };
  perform(call, signature_of(Algorithm::Broadcast, bytes, root), within, [&](const OpContext& context) {
    const bool is_near = node_of_[own_] == node_of_[root];
    if (is_near) {
      const auto local_root = std::count(node_of_.begin(), node_of_.begin() + root, node_of_[root]);
      node_->broadcast(context, bytes_at(data), bytes, static_cast<int>(local_root));
    }
    if (leaders_) leaders_->broadcast(data, bytes, node_of_[root]);
    if (!is_near) broadcast_from_leader(data, bytes);
  });
}

}  // namespace idist::detail::shm
