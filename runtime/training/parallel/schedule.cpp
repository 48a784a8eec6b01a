#include <algorithm>
#include <cmath>
#include <idist/error.hpp>
#include <idist/training/schedule.hpp>
#include <nlohmann/json.hpp>
#include <numbers>
#include <utility>

#include "runtime/training/replicas/living.hpp"

namespace idist {

Schedule::Schedule(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {
  // An earlier schedule may have set all rates to 0, as a warm-up does.
  const bool has_rates =
      std::ranges::any_of(optimizer.param_groups(), [](const auto& group) { return group.options().get_lr() != 0; });
  for (const Joinable* each : detail::Living<Joinable>::all()) {
    const auto* earlier = dynamic_cast<const Schedule*>(each);
    if (has_rates || earlier == nullptr || earlier == this || earlier->optimizer_ != optimizer_) continue;
    given_rate_ = earlier->given_rate_;
    ratios_ = earlier->ratios_;
  }
  for (const auto& group : optimizer.param_groups()) {
    if (given_rate_ == 0) given_rate_ = group.options().get_lr();
  }
}

// Groups may be added at any time, and have the rates that they were given until the next step.
std::vector<double> Schedule::ratios() const {
  std::vector<double> all = ratios_;
  const auto& groups = optimizer_->param_groups();
  while (all.size() < groups.size())
    all.push_back(given_rate_ == 0 ? 1 : groups[all.size()].options().get_lr() / given_rate_);
  return all;
}

void Schedule::set_step(std::int64_t step) {
  step_ = step;
  ratios_ = ratios();
  auto& groups = optimizer_->param_groups();
  for (std::size_t index = 0; index < groups.size(); ++index) groups[index].options().set_lr(value() * ratios_[index]);
}

nlohmann::json Schedule::state() const { return {{"step", step_}, {"ratios", ratios()}}; }

void Schedule::load_state(const nlohmann::json& state) {
  const auto step = state.at("step").get<std::int64_t>();
  ratios_ = state.value("ratios", ratios_);
  set_step(step);
}

detail::TrackedObjects Schedule::missed_state(const Group& /*joining*/) {
  return {{"schedule", {detail::own_state_of(*this)}}};
}

PiecewiseLinear::PiecewiseLinear(torch::optim::Optimizer& optimizer, std::vector<Milestone> milestones)
    : Schedule(optimizer), milestones_(std::move(milestones)) {
  if (milestones_.empty() || !std::ranges::is_sorted(milestones_, {}, &Milestone::step)) {
    throw Error("PiecewiseLinear needs one or more milestones, in the order of their steps");
  }
  set_step(0);
}

double PiecewiseLinear::value_at(std::int64_t step) const {
  const auto next = std::ranges::upper_bound(milestones_, step, {}, &Milestone::step);
  if (next == milestones_.begin()) return next->value;
  const Milestone& last = *std::prev(next);
  if (next == milestones_.end()) return last.value;
  const double share = static_cast<double>(step - last.step) / static_cast<double>(next->step - last.step);
  return std::lerp(last.value, next->value, share);
}

WarmupCosine::WarmupCosine(torch::optim::Optimizer& optimizer, const WarmupCosineOptions& options)
    : Schedule(optimizer), options_(options) {
  const bool is_valid = options.warmup_steps >= 0 && options.total_steps > options.warmup_steps &&
                        options.final_ratio >= 0 && options.final_ratio <= 1;
  if (!is_valid) throw Error("WarmupCosine needs 0 <= warmup_steps < total_steps, and a final_ratio from 0 to 1");
  if (given_rate() == 0)
    throw Error("WarmupCosine rises to the optimizer's rate, which is 0; give it the highest rate");
  set_step(0);
}

double WarmupCosine::value_at(std::int64_t step) const {
  const auto warmup = static_cast<double>(options_.warmup_steps), now = static_cast<double>(step);
  if (now < warmup) return given_rate() * now / warmup;
  const double progress = std::min(1.0, (now - warmup) / (static_cast<double>(options_.total_steps) - warmup));
  return given_rate() * std::lerp(options_.final_ratio, 1.0, (1 + std::cos(std::numbers::pi * progress)) / 2);
}

}  // namespace idist
