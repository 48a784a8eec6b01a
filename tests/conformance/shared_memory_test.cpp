// The parts of the shm backend that one process can test: its heap, a member that is paused, and its choice to spin.
#include <ATen/ops/empty.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <cmath>
#include <future>
#include <idist/error.hpp>
#include <idist/shared_memory.hpp>
#include <random>
#include <semaphore>

#include "runtime/backends/cpu/shm/heap.hpp"
#include "runtime/backends/cpu/shm/processors.hpp"
#include "tests/conformance/shm_members.hpp"

#undef CHECK
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>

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
  const std::size_t bytes_before = heap_bytes_in_use();
  const HeapOffset first_free = Heap::of_this_process().offset_of(idist::shared_empty({100'000}).data_ptr());
  std::array<at::Tensor, 16> tensors;
  for (int turn = 0; turn < 400; ++turn) {
    const auto slot = static_cast<int>(random() % tensors.size());
    if (tensors[slot].defined()) REQUIRE(tensors[slot].eq(slot).all().item<bool>());
    tensors[slot] = idist::shared_empty({static_cast<std::int64_t>(random() % 20'000)}).fill_(slot);
  }
  CHECK(heap_bytes_in_use() > bytes_before);
  tensors = {};
  CHECK(heap_bytes_in_use() == bytes_before);
  // The gaps have grown together again.
  CHECK(Heap::of_this_process().offset_of(idist::shared_empty({100'000}).data_ptr()) <= first_free);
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

TEST_CASE("a member that wakes after its peer has timed out cannot write into the peer's memory") {
  const bool reallocates = GENERATE(false, true);
  constexpr std::int64_t count = 4096;
  static std::binary_semaphore is_paused(0), may_wake(0);
  static OpContext of_owner;
  const OpContext patient = of_owner = {0, {std::chrono::minutes(1)}};
  const Kernel pause = [](auto... arguments) {
    is_paused.release();
    may_wake.acquire();
    add_words(arguments...);
  };
  const Kernel lose_patience = [](auto... /*arguments*/) {
    is_paused.acquire();
    of_owner.wait_policy.timeout = {};
  };
  const auto reduce = [](Node& member, const OpContext& context, const at::Tensor& tensor, Kernel kernel) {
    auto* data = static_cast<std::byte*>(tensor.data_ptr());
    member.all_reduce(context, data, data, tensor.nbytes(), {kernel, 1});
  };
  const auto members = make_members(2);
  at::Tensor owned = idist::shared_empty({count}, at::kLong).fill_(1);
  const at::Tensor other = idist::shared_empty({count}, at::kLong).fill_(1);

  auto paused = std::async(std::launch::async, [&] { reduce(*members[1], patient, other, pause); });
  CHECK_THROWS_WITH(reduce(*members[0], of_owner, owned, lose_patience), Catch::Matchers::ContainsSubstring("rank 1"));
  members[0]->segment().give_up("it timed out");
  CHECK(owned.eq(1).all().item<bool>());
  if (reallocates) {
    owned.reset();
    owned = idist::shared_empty({count}, at::kLong);
  }
  owned.fill_(7);
  may_wake.release();
  CHECK_THROWS_WITH(paused.get(), "shm was given up by rank 0: it timed out");
  CHECK(owned.eq(7).all().item<bool>());
}
