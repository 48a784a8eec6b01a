#include <ATen/ops/empty.h>

#include <idist/error.hpp>
#include <idist/training/metrics.hpp>
#include <idist/values.hpp>

namespace idist {

void Mean::update(const at::Tensor& values, std::int64_t weight) {
  if (values.numel() == 0 || weight == 0) return;
  const at::Tensor sum = values.detach().sum(at::kDouble).mul_(weight);
  tensor_sum_ = tensor_sum_.defined() ? tensor_sum_.add(sum.to(tensor_sum_.device())) : sum;
  count_ += values.numel() * weight;
}

void Mean::update(double value, std::int64_t weight) {
  // The mean of an empty batch is NaN, and must not count.
  if (weight == 0) return;
  sum_ += value * static_cast<double>(weight);
  count_ += weight;
}

void Mean::reset() { *this = Mean(group_); }

std::pair<double, std::int64_t> Mean::totals() const {
  const at::Tensor both = at::empty({2}, at::kDouble);
  auto* values = both.mutable_data_ptr<double>();
  values[0] = sum_ + (tensor_sum_.defined() ? tensor_sum_.item().toDouble() : 0);
  values[1] = static_cast<double>(count_);
  all_reduce(both, group_);
  return {values[0], static_cast<std::int64_t>(values[1])};
}

double Mean::compute() const {
  const auto [sum, count] = totals();
  if (count == 0) throw Error("the metric has seen no sample on any rank; call update() before compute()");
  return sum / static_cast<double>(count);
}

std::int64_t Mean::count() const { return all_reduce(count_, group_); }

nlohmann::json Mean::state() const {
  const auto [sum, count] = totals();
  return {{"sum", sum}, {"count", count}};
}

void Mean::load_state(const nlohmann::json& state) {
  // Every rank reads them, so that all fail alike.
  const auto sum = state.at("sum").get<double>();
  const auto count = state.at("count").get<std::int64_t>();
  reset();
  if (group_.rank() > 0) return;
  sum_ = sum;
  count_ = count;
}

void Accuracy::update(const at::Tensor& output, const at::Tensor& target) {
  const bool scores = output.dim() >= 2 && output.dim() == target.dim() + 1;
  const at::Tensor predicted = scores ? output.argmax(1) : output;
  if (predicted.sizes() != target.sizes() || (scores && output.size(1) < 2)) {
    throw Error(c10::str("Accuracy takes scores [N, classes, ...] or classes [N, ...] for targets [N, ...], not ",
                         output.sizes(), " for ", target.sizes()));
  }
  if (predicted.is_floating_point()) {
    throw Error("Accuracy got real numbers in place of classes; for two classes pass `output > threshold`");
  }
  Mean::update(predicted.eq(target.to(predicted.device())));
}

}  // namespace idist
