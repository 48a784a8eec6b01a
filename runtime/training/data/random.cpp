#include "runtime/training/data/random.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/functional.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randperm.h>

#include <algorithm>
#include <idist/context.hpp>
#include <idist/detail/encoding.hpp>
#include <idist/training/random.hpp>
#include <mutex>
#include <random>
#include <utility>

#include "runtime/collectives/lazy_device.hpp"

namespace idist {
namespace {

thread_local at::Generator current_batch_generator;

std::vector<at::Generator> default_generators() {
  std::vector<at::Generator> generators{at::detail::getDefaultCPUGenerator()};
  if (!device().is_cpu() && !detail::is_lazy(device())) {
    generators.push_back(at::globalContext().defaultGenerator(device()));
  }
  return generators;
}

// A checkpoint may come from another kind of device. The state of a generator is longer.
bool is_lazy_state(const at::Tensor& state) { return state.nbytes() == sizeof(std::uint64_t); }

}  // namespace

void manual_seed(std::uint64_t seed) {
  at::manual_seed(seed);
  if (detail::is_lazy(device())) detail::set_lazy_random_state(seed);
}

at::Generator batch_generator() {
  return current_batch_generator.defined() ? current_batch_generator : at::detail::getDefaultCPUGenerator();
}

namespace detail {

std::vector<std::size_t> permutation(std::size_t size, bool shuffle, std::uint64_t seed) {
  const auto count = static_cast<std::int64_t>(size);
  const at::Tensor order =
      shuffle ? at::randperm(count, at::detail::createCPUGenerator(seed), at::kLong) : at::arange(count, at::kLong);
  return {order.const_data_ptr<std::int64_t>(), order.const_data_ptr<std::int64_t>() + count};
}

void cycle_to(std::vector<std::size_t>& indices, std::size_t size) {
  const std::size_t given = indices.size();
  if (given == 0) return;
  indices.resize(size);
  for (std::size_t position = given; position < size; ++position) indices[position] = indices[position - given];
}

BatchSeed::BatchSeed(std::initializer_list<std::uint64_t> keys) {
  std::vector<std::uint32_t> words;
  for (const std::uint64_t key : keys)
    words.insert(words.end(), {static_cast<std::uint32_t>(key), static_cast<std::uint32_t>(key >> 32)});
  // The CPU's generator uses 32 bits of its seed, and the standard fixes how seed_seq mixes.
  std::uint32_t seed = 0;
  std::seed_seq(words.begin(), words.end()).generate(&seed, &seed + 1);
  outer_ = std::exchange(current_batch_generator, at::detail::createCPUGenerator(seed));
}

BatchSeed::~BatchSeed() { current_batch_generator = std::move(outer_); }

at::Tensor state_of_generator(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_state_of_generator(at::Generator generator, const at::Tensor& state) {
  const std::scoped_lock lock(generator.mutex());
  // set_state reads from the start of the storage, and needs it aligned.
  generator.set_state(state.clone());
}

std::vector<at::Tensor> random_states() {
  std::vector<at::Tensor> states = c10::fmap(default_generators(), state_of_generator);
  if (is_lazy(device())) states.push_back(encode(lazy_random_state()).view(at::kByte));
  return states;
}

void set_random_states(const std::vector<at::Tensor>& states) {
  const std::vector<at::Generator> generators = default_generators();
  for (std::size_t index = 0; index < std::min(states.size(), generators.size()); ++index) {
    if (!is_lazy_state(states[index])) set_state_of_generator(generators[index], states[index]);
  }
  if (is_lazy(device()) && !states.empty() && is_lazy_state(states.back())) {
    set_lazy_random_state(decode<std::uint64_t>(states.back().clone()));
  }
}

}  // namespace detail
}  // namespace idist
