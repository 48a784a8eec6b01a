// Averages a module's gradients in buckets while the backward pass still runs, as c10d::Reducer does in PyTorch. That
// class regroups its buckets after the first step, which changes how a resumed run rounds, and cannot be steered
// through its public members. This one needs only autograd's hooks, and sends through the library's own collectives.
#pragma once

#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <idist/training/distributed_data_parallel.hpp>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/training/parallel/fusion.hpp"

namespace idist::detail {

class Reducer {
 public:
  struct Handlers {
    // Before a pass sends its first bucket.
    std::function<void()> sending;
    // Once the averages are in the parameters' gradients.
    std::function<void()> finished;
  };

  Reducer(const torch::nn::Module& module, DdpOptions options, Handlers handlers);
  ~Reducer();

  // Whether the module has nothing to train.
  bool is_empty() const { return parameters_.empty(); }
  bool has_buckets() const { return !buckets_.empty(); }
  // The order in which a backward pass from `outputs` completes the gradients. Unused ones come last.
  std::vector<std::size_t> completion_order(const std::vector<at::Tensor*>& outputs) const;
  // Called once, before the first pass, with the same order on every rank.
  void make_buckets(const std::vector<std::size_t>& order);

  // Has the next backward pass averaged. The gradients of any other add up on this rank. May replace `outputs`.
  void expect_backward(const std::vector<at::Tensor*>& outputs);
  // Throws Error if the last pass left out a parameter, and so could not finish.
  void check_last_pass() const;
  // Makes the calls of one pass, for a rank that has no batch.
  void contribute_zeros() const;

  // What the sums are divided by.
  double divisor;

 private:
  struct Parameter {
    std::string name;
    at::Tensor tensor;
    bool is_sparse;
    // The tensor refers to this node only weakly, and the hook lives in it.
    decltype(torch::autograd::impl::grad_accumulator(tensor)) accumulator;
    std::uintptr_t hook_key;
    std::size_t bucket;
    at::Tensor view;  // of its part of the bucket
    bool is_ready;
    bool was_used;  // since the last average
  };
  struct Bucket {
    std::vector<std::size_t> members;
    at::Tensor flat;  // undefined for a sparse parameter, which is alone
    std::size_t ready = 0;
    // Gradients whose storage lies in `flat` hold a copy of this. Null once one has outlived its step.
    std::shared_ptr<at::Tensor> loan{};
  };

  std::vector<std::uint64_t> first_uses(const std::vector<at::Tensor*>& outputs) const;
  GradientExchange send(const at::Tensor& gradient) const;
  void allocate(Bucket& bucket);
  void deliver(Parameter& parameter);
  void on_gradient(Parameter& parameter);
  void mark_ready(Parameter& parameter);
  void finish_pass();

  DdpOptions options_;
  Handlers handlers_;
  std::vector<Parameter> parameters_;
  std::vector<Bucket> buckets_;
  bool shares_memory_;

  // The pass under way. Autograd calls the hooks on one thread for each device.
  std::mutex mutex_;
  bool expects_backward_ = false;
  std::vector<Parameter*> unused_;
  std::size_t ready_ = 0;
  std::vector<GradientExchange> exchanges_;  // of the first buckets, since all ranks must send them in one order
};

}  // namespace idist::detail
