// Bringing what the ranks have computed for their samples into the dataset's order.
#pragma once

#include <ATen/core/Tensor.h>

#include <idist/group.hpp>
#include <utility>
#include <vector>

namespace idist::detail {

// Where the samples that a pass has given this rank stand in the dataset.
struct Origins {
  using Runs = std::vector<std::pair<std::size_t, std::size_t>>;
  static constexpr std::size_t most_batches_of_stream = std::size_t{1} << 20;

  void add(const Runs& more, bool may_be_endless) {
    is_complete = !may_be_endless || runs.size() < most_batches_of_stream;
    if (is_complete) runs.insert(runs.end(), more.begin(), more.end());
  }

  Runs runs;  // as in ErasedBatch
  bool is_complete = true;
};

// Collective. If the dataset is `presharded`, each rank's samples come after those of the rank before it.
at::Tensor gather_in_order(const at::Tensor& rows, const Origins& origins, bool presharded, const Group& group);

}  // namespace idist::detail
