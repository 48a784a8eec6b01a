// Averages a replica's gradients in every backward pass that reaches it. The first pass shows which parameters get one
// dense gradient each, and in what order. From then on, those are sent in buckets while the pass still runs. The others
// are "loose", and are sent at its end, once the ranks have told each other what they have for them.
#pragma once

#include <deque>
#include <idist/training/distributed_data_parallel.hpp>
#include <optional>
#include <vector>

#include "runtime/training/parallel/backward_pass.hpp"
#include "runtime/training/parallel/buckets.hpp"
#include "runtime/training/replicas/gradient_hook.hpp"
#include "runtime/training/replicas/replica.hpp"

namespace idist::detail {

class Reducer final : Joinable {
 public:
  Reducer(Replica& replica, DdpOptions options);
  ~Reducer() override;

  // False inside no_sync().
  bool is_averaging = true;
  // For a pass that may give no parameter a gradient on this rank.
  void on_output_gradient();

  // For BackwardPass. The first returns whether the next model may send.
  bool send_ready();
  bool may_overlap_others() const;
  void send_rest();
  void finish();

 private:
  struct Parameter {
    at::Tensor tensor;
    std::optional<GradientHook> hook;
    // The plan.
    bool is_trained = false;
    bool is_irregular = false;  // It has once had a gradient after its bucket's.
    Bucket* bucket = nullptr;
    std::size_t member = 0;
    // The pass under way.
    int gradients = 0;
    std::size_t place = 0;  // in the order of their first gradients
    bool is_used = false;   // since the last average
  };

  void on_gradient(Parameter& parameter);
  void enter_pass();
  void begin_pass(bool keeps_plan);
  bool is_plan_stale() const;
  void open();
  void make_plan();
  bool sends_early() const;
  void send(Bucket& bucket);
  int source() const;
  double divisor() const;

  void stand_in(JoinCall call, std::int64_t keeps_plan) override;
  bool stands_in_for(JoinCall call, const Group& joining) const override;

  Replica& replica_;
  DdpOptions options_;
  std::shared_ptr<BackwardPass> pass_;
  std::deque<Parameter> parameters_;
  std::vector<at::Tensor> buffers_;
  bool has_sync_batch_norm_;

  bool has_plan_ = false;
  std::deque<Bucket> buckets_;

  // A parameter with a gradient that is not averaged yet, and its version then.
  std::optional<std::pair<const Parameter*, std::int64_t>> local_gradient_;

  // The pass under way.
  bool is_averaged_ = false;
  bool is_idle_ = false;  // This rank has no batch, and stands in.
  bool is_open_ = false;
  double weight_ = 1;
  std::size_t reached_ = 0;
  std::size_t sent_ = 0;
};

}  // namespace idist::detail
