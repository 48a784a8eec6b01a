// What the tests of the training library share. Include it after LibTorch.
#pragma once

#include <ATen/core/Tensor.h>

#undef CHECK
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cmath>
#include <idist/idist.hpp>
#include <numeric>
#include <vector>

using Catch::Matchers::ContainsSubstring;

inline idist::Group first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return idist::new_group(ranks);
}

// The tests run on the job's device, which is a GPU on the backend nccl. XLA leaves out those tagged [eager], which
// need addresses, sparse tensors, results before a mark, or a new graph for each of hundreds of numbers.
template <class Holder>
Holder on_device(Holder module) {
  module->to(idist::device());
  return module;
}

inline double distance(const at::Tensor& left, const at::Tensor& right) {
  REQUIRE(left.sizes() == right.sizes());
  return left.numel() == 0 ? 0 : left.to_dense().cpu().sub(right.to_dense().cpu()).abs().max().item<double>();
}

inline double distance(const std::vector<at::Tensor>& left, const std::vector<at::Tensor>& right) {
  REQUIRE(left.size() == right.size());
  double largest = 0;
  for (std::size_t index = 0; index < left.size(); ++index) {
    const double one = distance(left[index], right[index]);

    if (std::isnan(one) || one > largest) largest = one;
  }
  return largest;
}

inline bool same_on_all_ranks(const std::vector<at::Tensor>& tensors) {
  bool same = true;
  for (const at::Tensor& tensor : tensors) same = idist::broadcast(tensor.detach().clone()).equal(tensor) && same;
  return same;
}
