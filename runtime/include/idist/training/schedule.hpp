// Learning rate schedules.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

/// Moves the rate of every parameter group in straight lines between milestones, and holds it beyond them.
class PiecewiseLinear {
 public:
  struct Milestone {
    std::int64_t step;
    double value;
  };

  /// Sets the rate of step 0. Two milestones at one step make a jump. `optimizer` must outlive the schedule.
  PiecewiseLinear(torch::optim::Optimizer& optimizer, std::vector<Milestone> milestones);

  /// Sets the next step's rate. Call it after the optimizer's step().
  void step() { set_step(step_ + 1); }
  void set_step(std::int64_t step);
  double value() const;

  /// For Checkpoint.
  nlohmann::json state() const;
  void load_state(const nlohmann::json& state);

 private:
  torch::optim::Optimizer* optimizer_;
  std::vector<Milestone> milestones_;
  std::int64_t step_ = 0;
};

}  // namespace idist
#pragma GCC visibility pop
