// The parts of the shm backend that one process can test: its kernels, its heap, and its choice to spin.
#include <ATen/ops/empty.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <cmath>
#include <idist/error.hpp>
#include <idist/shared_memory.hpp>
#include <random>

#include "runtime/backends/cpu/shm/heap.hpp"
#include "runtime/backends/cpu/shm/processors.hpp"

#undef CHECK
#include <catch2/catch_test_macros.hpp>

namespace {

using namespace idist::detail::shm;

std::size_t heap_bytes_in_use() {
  struct stat status{};
  REQUIRE(::fstat(Heap::of_this_process().file().get(), &status) == 0);
  return status.st_blocks * 512;
}

Processors on_cores(std::initializer_list<int> cores, double quota = INFINITY) {
  Processors processors{.quota = quota};
  for (const int core : cores) CPU_SET(core, &processors.allowed);
  return processors;
}

}  // namespace

TEST_CASE("ranks spin only if affinity and quota leave each a core") {
  CHECK(has_a_core_each(std::array{on_cores({0}), on_cores({1})}));
  CHECK(has_a_core_each(std::array{on_cores({0, 1}, 2), on_cores({0, 1}, 2)}));
  CHECK_FALSE(has_a_core_each(std::array{on_cores({3}), on_cores({3})}));
  CHECK_FALSE(has_a_core_each(std::array{on_cores({0, 1, 2}, 1.5), on_cores({0, 1, 2}, 1.5)}));
}

TEST_CASE("shared tensors never overlap, and their memory goes back to the system") {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same cases every time
  std::array<at::Tensor, 16> tensors;
  for (int turn = 0; turn < 400; ++turn) {
    const auto slot = static_cast<int>(random() % tensors.size());
    if (tensors[slot].defined()) REQUIRE(tensors[slot].eq(slot).all().item<bool>());
    tensors[slot] = idist::shared_empty({static_cast<std::int64_t>(random() % 20'000)}).fill_(slot);
  }
  CHECK(heap_bytes_in_use() > 0);
  tensors = {};
  CHECK(heap_bytes_in_use() == 0);
  // The gaps have grown together again.
  CHECK(Heap::of_this_process().place_of(idist::shared_empty({100'000}).data_ptr()) == 0);
}

TEST_CASE("a tensor moves to shared memory with its views, and stays there when it grows") {
  const at::Tensor tensor = at::empty({6}).fill_(7);
  const at::Tensor view = tensor.narrow(0, 2, 2);
  CHECK_FALSE(idist::is_in_shared_memory(tensor));
  CHECK(idist::move_to_shared_memory(tensor).is_same(tensor));
  CHECK(idist::is_in_shared_memory(view));
  view.fill_(1);
  CHECK(tensor.sum().item<float>() == 30);
  CHECK(idist::is_in_shared_memory(tensor.resize_({100'000})));
  CHECK_FALSE(idist::is_in_shared_memory(tensor.clone()));
  CHECK_THROWS_AS(idist::move_to_shared_memory({}), idist::Error);
  CHECK_THROWS_AS(idist::shared_empty({std::int64_t{1} << 50}), idist::Error);
}

TEST_CASE("a forked child that frees and allocates leaves its parent's tensors alone") {
  at::Tensor tensor = idist::shared_empty({1000}).fill_(3);
  const pid_t child = ::fork();
  if (child == 0) {
    tensor.reset();
    ::_exit(idist::shared_empty({1000}).fill_(4).sum().item<float>() == 4000 ? 0 : 1);
  }
  int status = -1;
  REQUIRE(::waitpid(child, &status, 0) == child);
  CHECK(status == 0);
  CHECK(tensor.sum().item<float>() == 3000);
}
