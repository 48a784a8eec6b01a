#include <algorithm>
#include <cmath>
#include <idist/error.hpp>
#include <idist/training/schedule.hpp>
#include <nlohmann/json.hpp>
#include <utility>

namespace idist {

PiecewiseLinear::PiecewiseLinear(torch::optim::Optimizer& optimizer, std::vector<Milestone> milestones)
    : optimizer_(&optimizer), milestones_(std::move(milestones)) {
  if (milestones_.empty() || !std::ranges::is_sorted(milestones_, {}, &Milestone::step)) {
    throw Error("PiecewiseLinear needs one or more milestones, in the order of their steps");
  }
  set_step(0);
}

void PiecewiseLinear::set_step(std::int64_t step) {
  step_ = step;
  for (auto& group : optimizer_->param_groups()) group.options().set_lr(value());
}

double PiecewiseLinear::value() const {
  const auto next = std::ranges::upper_bound(milestones_, step_, {}, &Milestone::step);
  if (next == milestones_.begin()) return next->value;
  const Milestone& last = *std::prev(next);
  if (next == milestones_.end()) return last.value;
  const double share = static_cast<double>(step_ - last.step) / static_cast<double>(next->step - last.step);
  return std::lerp(last.value, next->value, share);
}

nlohmann::json PiecewiseLinear::state() const { return {{"step", step_}}; }

void PiecewiseLinear::load_state(const nlohmann::json& state) { set_step(state.at("step").get<std::int64_t>()); }

}  // namespace idist
