// The seeded orders and generators behind samplers and loaders.
#pragma once

#include <ATen/core/Generator.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace idist::detail {

// 0 to size - 1, in order or as torch.randperm gives them for `seed`.
std::vector<std::size_t> permutation(std::size_t size, bool shuffle, std::uint64_t seed);

// Makes `indices` `size` long, by cutting them or by repeating them from the start.
void cycle_to(std::vector<std::size_t>& indices, std::size_t size);

// While it lives, batch_generator() on this thread is seeded from `keys`.
class BatchSeed {
 public:
  explicit BatchSeed(std::initializer_list<std::uint64_t> keys);
  BatchSeed(const BatchSeed&) = delete;
  BatchSeed& operator=(const BatchSeed&) = delete;
  ~BatchSeed();

 private:
  at::Generator outer_;
};

at::Tensor state_of_generator(at::Generator generator);
void set_state_of_generator(at::Generator generator, const at::Tensor& state);

// The states of this rank's default generators: the CPU's, then that of device() if it is a GPU.
std::vector<at::Tensor> random_states();
void set_random_states(const std::vector<at::Tensor>& states);

}  // namespace idist::detail
