#include <ATen/ops/empty.h>

#include <cmath>
#include <idist/error.hpp>
#include <idist/training/metrics.hpp>
#include <idist/values.hpp>

#include "runtime/collectives/extension.hpp"

namespace idist {
namespace {

void add_to(at::Tensor& total, const at::Tensor& term) {
  total = total.defined() ? total.add(term.to(total.device())) : term;
}

double value_of(const at::Tensor& total) { return total.defined() ? total.item<double>() : 0; }

// The mean of an empty batch is NaN, and must not count.
bool counts(double weight) {
  if (!std::isfinite(weight) || weight < 0) throw Error(c10::str("a metric's weight must be 0 or more, not ", weight));
  return weight > 0;
}

}  // namespace

void Mean::update(const at::Tensor& values, double weight) {
  if (!counts(weight) || values.numel() == 0) return;
  add_to(tensor_sum_, values.detach().sum(at::kDouble).mul_(weight));
  weight_ += static_cast<double>(values.numel()) * weight;
}

void Mean::update(double value, double weight) {
  if (!counts(weight)) return;
  sum_ += value * weight;
  weight_ += weight;
}

void Mean::update(const at::Tensor& values, const at::Tensor& weights) {
  if (weights.dim() > 0 && weights.sizes() != values.sizes()) {
    throw Error(
        c10::str("Mean takes one weight, or one for each value, not ", weights.sizes(), " for ", values.sizes()));
  }
  const at::Tensor each = weights.detach().to(values.device(), at::kDouble).expand_as(values);
  add_to(tensor_sum_, each.mul(values.detach()).masked_fill_(each.eq(0), 0).sum());
  add_to(tensor_weight_, each.sum());
}

void Mean::reset() { *this = Mean(group_); }

std::pair<double, double> Mean::totals() const {
  const detail::PurposeScope scope(detail::Purpose::Metric, group_);
  const at::Tensor both = at::empty({2}, at::kDouble);
  auto* values = both.mutable_data_ptr<double>();
  values[0] = sum_ + value_of(tensor_sum_);
  values[1] = weight_ + value_of(tensor_weight_);
  all_reduce(both, group_);
  return {values[0], values[1]};
}

double Mean::compute() const {
  const auto [sum, weight] = totals();
  if (weight == 0) throw Error("the metric has seen no sample on any rank; call update() before compute()");
  return sum / weight;
}

std::int64_t Mean::count() const { return std::llround(totals().second); }

nlohmann::json Mean::state() const {
  const auto [sum, weight] = totals();
  return {{"sum", sum}, {"count", weight}};
}

void Mean::load_state(const nlohmann::json& state) {
  // Every rank reads them, so that all fail alike.
  const auto sum = state.at("sum").get<double>();
  const auto weight = state.at("count").get<double>();
  reset();
  if (group_.rank() > 0) return;
  sum_ = sum;
  weight_ = weight;
}

// 0 if no axis fits.
std::int64_t Accuracy::class_axis(c10::IntArrayRef scores, c10::IntArrayRef target) {
  const auto last = static_cast<std::int64_t>(target.size());
  const auto fits = [&](std::int64_t axis) {
    std::vector<std::int64_t> rest = scores.vec();
    if (axis < 1 || axis > last || scores[axis] < 2) return false;
    rest.erase(rest.begin() + axis);
    return rest == target;
  };
  if (const auto given = options_.class_axis) {
    const std::int64_t axis = *given < 0 ? *given + last + 1 : *given;
    return fits(axis) ? axis : 0;
  }
  if (last == 1 || fits(1) != fits(last)) {
    if (last > 1) axis_seen_ = fits(1) ? 1 : -1;
    return fits(1) ? 1 : fits(last) ? last : 0;
  }
  if (!fits(1)) return 0;
  if (axis_seen_) return axis_seen_ == 1 ? 1 : last;
  throw Error(c10::str("Accuracy cannot tell which axis of the scores ", scores, " has the classes; make it with ",
                       "{.class_axis = -1} for [N, T, classes], or {.class_axis = 1} for [N, classes, T]"));
}

void Accuracy::update(const at::Tensor& output, const at::Tensor& target) {
  const bool has_scores = output.dim() >= 2 && output.dim() == target.dim() + 1;
  const std::int64_t axis = has_scores ? class_axis(output.sizes(), target.sizes()) : 0;
  const at::Tensor predicted = axis > 0 ? output.argmax(axis) : output;
  if (predicted.sizes() != target.sizes()) {
    throw Error(
        c10::str("Accuracy takes scores [N, classes, ...] or [N, ..., classes], or classes [N, ...], for targets ",
                 "[N, ...], not ", output.sizes(), " for ", target.sizes()));
  }
  if (predicted.is_floating_point()) {
    throw Error("Accuracy got real numbers in place of classes; for two classes pass `output > threshold`");
  }
  const at::Tensor wanted = target.to(predicted.device());
  // In a narrower type, -100 would wrap around to a class.
  Mean::update(predicted.eq(wanted), wanted.to(at::kLong).ne(options_.ignore_index));
}

}  // namespace idist
