// Learning rate schedules.
#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <idist/training/detail/tracked.hpp>
#include <nlohmann/json_fwd.hpp>
#include <vector>

#pragma GCC visibility push(default)
namespace idist {

/// Sets the rate of the optimizer's first parameter group. The others keep their ratios to that one.
class Schedule : public detail::Joinable {
 public:
  /// Sets the next step's rate. Call it after the optimizer's step().
  void step() { set_step(step_ + 1); }
  void set_step(std::int64_t step);
  double value() const { return value_at(step_); }

  /// For Checkpoint.
  nlohmann::json state() const;
  void load_state(const nlohmann::json& state);

 protected:
  /// `optimizer` must outlive the schedule.
  explicit Schedule(torch::optim::Optimizer& optimizer);
  /// The rate that the optimizer was given.
  double given_rate() const { return given_rate_; }

 private:
  virtual double value_at(std::int64_t step) const = 0;
  std::vector<double> ratios() const;
  detail::TrackedObjects missed_state(const Group& joining) override;

  torch::optim::Optimizer* optimizer_;
  double given_rate_ = 0;
  std::vector<double> ratios_;
  std::int64_t step_ = 0;
};

/// Moves the rate in straight lines between milestones, and holds it beyond them.
class PiecewiseLinear : public Schedule {
 public:
  struct Milestone {
    std::int64_t step;
    double value;
  };

  /// Sets the rate of step 0. Two milestones at one step make a jump.
  PiecewiseLinear(torch::optim::Optimizer& optimizer, std::vector<Milestone> milestones);

 private:
  double value_at(std::int64_t step) const override;

  std::vector<Milestone> milestones_;
};

struct WarmupCosineOptions {
  std::int64_t warmup_steps = 0;
  /// The warm-up included.
  std::int64_t total_steps = 0;
  /// The last rate, as a share of the highest.
  double final_ratio = 0;
};

/// Rises in a straight line from 0 to the optimizer's rate, falls along half a cosine, and then holds the last rate.
class WarmupCosine : public Schedule {
 public:
  /// Sets the rate of step 0.
  WarmupCosine(torch::optim::Optimizer& optimizer, const WarmupCosineOptions& options);

 private:
  double value_at(std::int64_t step) const override;

  WarmupCosineOptions options_;
};

}  // namespace idist
#pragma GCC visibility pop
