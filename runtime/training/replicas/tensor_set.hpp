// A set of tensors that does not keep them alive. Safe from any thread.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>

namespace idist::detail {

class TensorSet {
 public:
  void insert(const std::vector<at::Tensor>& tensors) {
    const std::scoped_lock lock(mutex_);
    std::erase_if(members_, [](const auto& each) { return each.second.expired(); });
    for (const at::Tensor& tensor : tensors)
      members_.try_emplace(tensor.unsafeGetTensorImpl(), tensor.getIntrusivePtr());
  }

  bool contains(const at::Tensor& tensor) const {
    const std::scoped_lock lock(mutex_);
    return members_.contains(tensor.unsafeGetTensorImpl());
  }

 private:
  mutable std::mutex mutex_;
  // A weak pointer keeps an address from being used again.
  std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> members_;
};

}  // namespace idist::detail
