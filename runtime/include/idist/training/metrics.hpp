// Metrics that add up sums and weights, so that they are exact however the samples are spread over ranks and batches.
// update() communicates nothing and does not wait for a GPU. compute(), count() and state() are collective.
#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <cstdint>
#include <idist/group.hpp>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <utility>

#pragma GCC visibility push(default)
namespace idist {

class Mean {
 public:
  explicit Mean(Group group = {}) : group_(std::move(group)) {}

  /// Gives each element this weight, which is 0 or more. For a batch's mean loss, pass the batch's size.
  void update(const at::Tensor& values, double weight = 1);
  void update(double value, double weight = 1);
  void update(const auto& values, std::integral auto weight) { update(values, static_cast<double>(weight)); }
  /// With a weight for each element, such as a mask, or one for all, such as a number of tokens.
  void update(const at::Tensor& values, const at::Tensor& weights);
  void reset();

  /// An Error if no rank has seen a value.
  double compute() const;
  /// The sum of the weights, rounded.
  std::int64_t count() const;

  /// For Checkpoint.
  nlohmann::json state() const;
  void load_state(const nlohmann::json& state);

 private:
  std::pair<double, double> totals() const;

  Group group_;
  // The weighted sum and the weight are each the sum of a number and a tensor.
  at::Tensor tensor_sum_, tensor_weight_;
  double sum_ = 0, weight_ = 0;
};

struct AccuracyOptions {
  /// Of the scores: 1 for [N, classes, ...], and -1 for [N, ..., classes]. By default their shape decides.
  std::optional<std::int64_t> class_axis;
  /// Targets of this value are padding, as for cross_entropy.
  std::int64_t ignore_index = -100;
  Group group;
};

/// The share of predictions that equal their target.
class Accuracy : private Mean {
 public:
  explicit Accuracy(Group group = {}) : Mean(std::move(group)) {}
  explicit Accuracy(const AccuracyOptions& options) : Mean(options.group), options_(options) {}

  /// `output` holds scores, with one more axis than `target`; or, in the shape of `target`, the predicted classes.
  /// It is an Error if two axes could be that of the classes, and no earlier batch has shown which.
  void update(const at::Tensor& output, const at::Tensor& target);

  using Mean::compute;
  using Mean::count;
  using Mean::load_state;
  using Mean::reset;
  using Mean::state;

 private:
  std::int64_t class_axis(c10::IntArrayRef scores, c10::IntArrayRef target);

  AccuracyOptions options_;
  std::optional<std::int64_t> axis_seen_;
};

}  // namespace idist
#pragma GCC visibility pop
