// Gloo on plain memory: what carries a group's data between nodes. Every call blocks.
#pragma once

#include <c10/core/ScalarType.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <idist/op.hpp>
#include <memory>

namespace c10d {
class Backend;
}  // namespace c10d

namespace idist::detail::shm {

class InterNodeTransport {
 public:
  InterNodeTransport(std::shared_ptr<c10d::Backend> gloo, std::chrono::milliseconds limit)
      : timeout(limit), gloo_(std::move(gloo)) {}

  // Whether Gloo has this reduction in every version of LibTorch.
  static bool reduces(c10::ScalarType dtype, Op op);

  c10d::Backend& gloo() const { return *gloo_; }
  void all_gather(const void* own, void* all, std::size_t bytes) const;
  void all_reduce(void* data, std::size_t bytes, c10::ScalarType dtype, Op op) const;
  void broadcast(void* data, std::size_t bytes, int root) const;
  // Whether all gave the same signature, and `so_far` was true on all.
  bool agrees(std::uint64_t signature, bool so_far) const;

  std::chrono::milliseconds timeout;

 private:
  std::shared_ptr<c10d::Backend> gloo_;
};

}  // namespace idist::detail::shm
