// Tensors whose memory can be sent as it is.
#pragma once

#include <ATen/core/Tensor.h>

namespace idist::detail {

// For a dense tensor: whether its elements lie one after the other, with the values that they stand for.
inline bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// For any tensor.
inline bool is_plain_on_cpu(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.is_quantized() && is_plain(tensor);
}

}  // namespace idist::detail
