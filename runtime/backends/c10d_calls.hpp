// From c10d's arguments to a Call, from an Op to c10d's and back, and the Work that a backend of our own completes.
#pragma once

#include <algorithm>
#include <array>
#include <idist/error.hpp>
#include <optional>
#include <span>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "runtime/backends/c10d_fwd.hpp"
#include "runtime/backends/call.hpp"

namespace idist::detail {

// In the order of Op.
inline constexpr std::array c10d_ops = {c10d::ReduceOp::SUM,  c10d::ReduceOp::PRODUCT, c10d::ReduceOp::MIN,
                                        c10d::ReduceOp::MAX,  c10d::ReduceOp::BAND,    c10d::ReduceOp::BOR,
                                        c10d::ReduceOp::BXOR, c10d::ReduceOp::AVG};

inline c10d::ReduceOp::RedOpType to_c10d(Op op) { return c10d_ops.at(static_cast<std::size_t>(op)); }

// Nothing for a premultiplied sum.
inline std::optional<Op> from_c10d(const c10d::ReduceOp& op) {
  const auto* found = std::ranges::find(c10d_ops, op.op_);
  return found == c10d_ops.end() ? std::nullopt : std::optional(static_cast<Op>(found - c10d_ops.begin()));
}

inline int root_of(const auto& options, int size) {
  if (options.rootRank < 0 || options.rootRank >= size) throw Error("the root is no rank of this process group");
  return static_cast<int>(options.rootRank);
}

// `options` give the reduction and the root, if they have them. The backend refuses a root that is out of range.
inline Call call_on(Verb verb, const Tensors& tensors, const auto& options, std::span<const int> ranks,
                    bool on_device = false) {
  Call call{verb};
  std::int64_t elements = 0;
  for (const at::Tensor& tensor : tensors) elements += tensor.numel();
  if (!tensors.empty()) call.of(tensors.front().scalar_type(), {elements}, on_device);
  if (verb == Verb::AllToAll) call.shape.front() = Call::any_length;
  if constexpr (requires { options.reduceOp; }) call.with(from_c10d(options.reduceOp).value_or(Op::Sum));
  if constexpr (requires { options.rootRank; }) {
    if (options.rootRank >= 0 && options.rootRank < std::ssize(ranks)) call.root = ranks[options.rootRank];
  }
  return call;
}

class FutureWork : public c10d::Work {
 public:
  // With a `title`, torch.profiler shows it from now until it is complete.
  FutureWork(c10d::OpType type, Tensors outputs, const char* title = nullptr)
      : Work(-1, type, title, title ? std::optional(outputs) : std::nullopt), outputs_(std::move(outputs)) {}

  Tensors result() override { return outputs_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  int sourceRank() const override { return source_; }

  void complete(const std::exception_ptr& error, int source = -1) {
    source_ = source;
    // Whoever the future wakes may stop the profiler, which frees the record that this writes to.
    if (recordFunctionEndCallback_) std::exchange(recordFunctionEndCallback_, nullptr)();
    if (error) {
      future_->setError(error);
    } else {
      future_->markCompleted(outputs_);
    }
    finish(error);
  }

 private:
  Tensors outputs_;
  // Not ListType::ofTensors(), which may have been destroyed when a process leaves its job at exit.
  c10::intrusive_ptr<c10::ivalue::Future> future_ =
      c10::make_intrusive<c10::ivalue::Future>(c10::ListType::create(c10::TensorType::get()));
  int source_ = -1;
};

}  // namespace idist::detail
