// Which rows of each parameter a rank updates, where an optimizer's state is sharded. The parameters are laid end to
// end and cut into equal parts, so most belong to one rank whole. Every rank has a state for each, with none of its
// rows if need be, so that the ranks' optimizers differ in nothing but those rows.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <idist/group.hpp>
#include <optional>
#include <unordered_map>
#include <vector>

namespace torch::optim {
class Optimizer;
}

namespace idist::detail {

struct Rows {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer);

class Shards {
 public:
  Shards(const torch::optim::Optimizer& optimizer, Group group);

  // Whether an optimizer of this parameter was asked to save memory.
  static bool is_wanted_for(const at::Tensor& parameter);

  const Group& group() const { return group_; }
  // Takes in the parameters that the group has come to replicate, and cuts their state down to this rank's rows.
  void update(torch::optim::Optimizer& optimizer);
  // Nothing for a parameter that every rank updates whole.
  std::optional<Rows> rows_of(const at::Tensor& parameter) const;
  // Collective. Calls `step` while each parameter and its gradient are only this rank's rows, and then shares those.
  void step(torch::optim::Optimizer& optimizer, const std::function<void()>& step);

 private:
  struct Piece {
    at::Tensor parameter;
    Rows rows;
  };

  void divide(const std::vector<at::Tensor>& parameters);

  Group group_;
  std::unordered_map<const void*, Piece> own_;
  // By owner.
  std::vector<std::vector<Piece>> pieces_;
};

}  // namespace idist::detail
