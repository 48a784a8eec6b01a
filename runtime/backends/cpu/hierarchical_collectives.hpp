// The collectives of a whole group, on plain memory: in steps through shared memory if it has one node, and else by
// schedules over its mesh. Every one compares the members' calls before it writes anything. Serves one thread at a
// time. After any exception but a Disagreement, every later call fails too.
#pragma once

#include <exception>
#include <optional>

#include "runtime/backends/cpu/internode/transport.hpp"
#include "runtime/backends/cpu/shm/kernels.hpp"
#include "runtime/backends/cpu/shm/node.hpp"
#include "runtime/backends/direct_path.hpp"
#include "runtime/backends/errors.hpp"

namespace idist::detail::shm {

class HierarchicalCollectives final : public HostCollectives {
 public:
  // `ranks` name the members in messages.
  HierarchicalCollectives(std::unique_ptr<Node> node, const std::shared_ptr<Mesh>& mesh, std::vector<int> ranks,
                          std::chrono::milliseconds timeout);

  bool spans_nodes() const { return transport_.has_value(); }
  // Whether all_reduce and reduce_scatter have this reduction.
  static bool reduces(c10::ScalarType dtype, Op op, bool across_nodes);

  void barrier(const Call& call) override;
  void all_reduce(const Call& call, const ReductionBuffers& own) override;
  void reduce(const Call& call, const ReductionBuffers& own, int root) override;
  void reduce_scatter(const Call& call, const ReductionBuffers& own) override;
  void all_gather(const Call& call, const void* input, void* output, std::size_t bytes) override;
  void broadcast(const Call& call, void* data, std::size_t bytes, int root) override;
  void exchange(const Call& call, std::span<const Share> outgoing, std::span<const Share> incoming) override;

  // Fails the other members. Safe from any thread.
  void give_up(const std::string& reason);

  WaitPolicy wait_policy;

 private:
  void perform(const Call& call, const Collective& collective, const ReductionBuffers* reduction = nullptr);
  bool attempt(std::uint64_t signature, const Collective& collective, const ReductionBuffers* reduction);
  bool run_on_node(const OpContext& context, const Collective& collective, Arithmetic how);

  std::vector<int> ranks_;
  int own_;
  std::unique_ptr<Node> node_;
  std::optional<InterNodeTransport> transport_;
  const KernelSet& kernels_ = kernel_sets().front();
  std::exception_ptr failure_;
};

}  // namespace idist::detail::shm
