// The memory in which dense gradients are averaged, as in c10d::Reducer. That class regroups its buckets after the
// first step, which changes how a resumed run rounds, and cannot be steered through its public members.
#pragma once

#include <idist/training/distributed_data_parallel.hpp>
#include <memory>
#include <vector>

#include "runtime/training/parallel/fusion.hpp"

namespace idist::detail {

// One pass packs every member, sends, and then delivers each.
class Bucket {
 public:
  // One that `saves_memory` takes the gradients, and stays out of shared memory, where each rank would map the others'.
  Bucket(std::vector<at::Tensor> parameters, const DdpOptions& options, bool saves_memory);

  // False once the parameter has another dtype, device or shape.
  bool fits(std::size_t member) const;
  // Whether a parameter has no gradient from pack() to deliver(), so that none is in memory twice.
  bool takes_gradients() const { return takes_gradients_; }

  void begin();
  // `is_used` says whether this rank has added to the gradient since its last average.
  void pack(std::size_t member, bool is_used);
  bool is_packed(std::size_t member) const { return members_[member].is_packed; }
  bool is_full() const { return packed_ == members_.size(); }
  void send(double weight, double divisor);
  // In place of the above, for a rank that has no batch.
  void send_zeros(double divisor);
  void wait();
  // One that no rank has used keeps its gradient, or its lack of one.
  void deliver(std::size_t member);

 private:
  struct Member {
    at::Tensor parameter;
    at::Tensor view;   // of its part of the bucket
    at::Tensor taken;  // its gradient, if the program may refer to that
    bool is_packed = false;
    bool is_used = false;
  };

  void allocate();
  void lend(const at::Tensor& gradient, const at::Tensor& view) const;

  std::vector<Member> members_;
  DdpOptions options_;
  bool takes_gradients_;
  bool shares_memory_;
  at::Tensor flat_;
  // Its end, with a number for each member that stays 0 if no rank has used it.
  at::Tensor uses_;
  // Gradients whose storage lies in `flat_` hold a copy of this. Null once one has outlived its step.
  std::shared_ptr<at::Tensor> loan_;
  std::size_t packed_ = 0;
  std::optional<GradientExchange> exchange_;
};

}  // namespace idist::detail
