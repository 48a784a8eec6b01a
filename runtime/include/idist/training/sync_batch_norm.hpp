// Batch normalisation over the batches of all ranks.
#pragma once

#include <torch/nn/modules/batchnorm.h>

#include <idist/group.hpp>
#include <ostream>

#pragma GCC visibility push(default)
namespace idist {

/// Stands in for BatchNorm1d, 2d and 3d, with their parameters and buffers. In training mode its forward and backward
/// passes are collective; the ranks' batches may differ in size, or be empty.
class SyncBatchNormImpl : public torch::nn::NormImplBase<0, SyncBatchNormImpl, torch::nn::BatchNormOptions> {
 public:
  explicit SyncBatchNormImpl(const torch::nn::BatchNormOptions& options, Group group = {});

  at::Tensor forward(const at::Tensor& input);
  void pretty_print(std::ostream& stream) const override;

 protected:
  void _check_input_dim(const at::Tensor& input) override;

 private:
  Group group_;
};
TORCH_MODULE(SyncBatchNorm);

/// Replaces each BatchNorm layer that a Sequential holds by a SyncBatchNorm with the same tensors. C++ cannot replace
/// a layer that a module calls as its own member: that is an Error which names the layer, and changes nothing.
void convert_sync_batchnorm(torch::nn::Module& model, const Group& group = {});

}  // namespace idist
#pragma GCC visibility pop
