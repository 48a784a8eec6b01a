// Metrics that add up sums and counts, so that they are exact however the samples are spread over ranks and batches.
// update() communicates nothing and does not wait for a GPU. compute(), count() and state() are collective.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <idist/group.hpp>
#include <nlohmann/json_fwd.hpp>
#include <utility>

#pragma GCC visibility push(default)
namespace idist {

class Mean {
 public:
  explicit Mean(Group group = {}) : group_(std::move(group)) {}

  /// Counts each element `weight` times. For a batch's mean loss, pass the batch's size.
  void update(const at::Tensor& values, std::int64_t weight = 1);
  void update(double value, std::int64_t weight = 1);
  void reset();

  /// An Error if no rank has seen a value.
  double compute() const;
  std::int64_t count() const;

  /// For Checkpoint.
  nlohmann::json state() const;
  void load_state(const nlohmann::json& state);

 private:
  std::pair<double, std::int64_t> totals() const;

  Group group_;
  at::Tensor tensor_sum_;
  double sum_ = 0;
  std::int64_t count_ = 0;
};

/// The share of predictions that equal their target.
class Accuracy : private Mean {
 public:
  explicit Accuracy(Group group = {}) : Mean(std::move(group)) {}

  /// `output` holds scores, with the classes on axis 1; or, in the shape of `target`, the predicted classes.
  void update(const at::Tensor& output, const at::Tensor& target);

  using Mean::compute;
  using Mean::count;
  using Mean::load_state;
  using Mean::reset;
  using Mean::state;
};

}  // namespace idist
#pragma GCC visibility pop
