// LibTorch can neither write nor read the tensors of a lazy device, so an archive's tensors pass through the host.
#pragma once

#include <torch/serialize/archive.h>

namespace idist::detail {

// An optimizer shows its state, whatever its class, only to an archive, and that has no public way to the tensors. An
// explicit instantiation may name a private member.
template <class Archive, auto Contents>
struct ArchiveAccess {
  friend void move_tensors(Archive& archive, c10::Device device) {
    archive.*Contents = (archive.*Contents).deepcopy(device);
  }
};

void move_tensors(torch::serialize::OutputArchive& archive, c10::Device device);
void move_tensors(torch::serialize::InputArchive& archive, c10::Device device);
template struct ArchiveAccess<torch::serialize::OutputArchive, &torch::serialize::OutputArchive::module_>;
template struct ArchiveAccess<torch::serialize::InputArchive, &torch::serialize::InputArchive::module_>;

}  // namespace idist::detail
