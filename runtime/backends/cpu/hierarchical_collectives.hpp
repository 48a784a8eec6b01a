// The collectives of a whole group, on plain memory: through shared memory within each node, and between the nodes'
// leaders through Gloo. Every one compares the members' calls before it writes anything. Serves one thread at a time.
// After any exception but a Disagreement, every later call fails too.
#pragma once

#include <exception>
#include <optional>

#include "runtime/backends/cpu/backend.hpp"
#include "runtime/backends/cpu/internode/transport.hpp"
#include "runtime/backends/cpu/shm/kernels.hpp"
#include "runtime/backends/cpu/shm/node.hpp"
#include "runtime/backends/errors.hpp"

namespace idist::detail::shm {

class HierarchicalCollectives final : public HostCollectives {
 public:
  // Collective. `gloo` connects the members, whose `ranks` are for messages. Throws as meet_neighbours() does.
  HierarchicalCollectives(std::shared_ptr<c10d::Backend> gloo, std::vector<int> ranks, int own,
                          const ConnectLeaders& connect, std::chrono::milliseconds timeout);

  bool spans_nodes() const { return node_->size() < std::ssize(ranks_); }
  // Whether all_reduce and reduce_scatter have this reduction.
  static bool reduces(c10::ScalarType dtype, Op op, bool across_nodes);
  c10d::Backend& gloo() const { return everyone_.gloo(); }

  void barrier(const Call& call) override;
  void all_reduce(const Call& call, const ReductionBuffers& own) override;
  void reduce_scatter(const Call& call, const ReductionBuffers& own) override;
  void all_gather(const Call& call, const void* input, void* output, std::size_t bytes) override;
  void broadcast(const Call& call, void* data, std::size_t bytes, int root) override;

  // Fails the other members of this node. Safe from any thread.
  void give_up(const std::string& reason) { node_->segment().give_up(reason); }

  WaitPolicy wait_policy;

 private:
  template <class Within, class Across>
  void perform(const Call& call, std::uint64_t signature, const Within& within, const Across& across);
  bool agrees_across_nodes(const OpContext& context);
  std::vector<Call> gather_calls(const Call& own);
  void reduce_across_nodes(const OpContext& context, const ReductionBuffers& own);
  void broadcast_from_leader(void* data, std::size_t bytes);
  Arithmetic arithmetic(c10::ScalarType dtype, Op op) const;

  InterNodeTransport everyone_;
  std::optional<InterNodeTransport> leaders_;  // On a leader, if there are others.
  std::vector<int> ranks_;
  int own_;
  std::vector<int> node_of_;
  std::unique_ptr<Node> node_;
  const KernelSet& kernels_ = kernel_sets().front();
  std::exception_ptr failure_;
};

}  // namespace idist::detail::shm
