#include "runtime/bootstrap/placement.hpp"

#include <array>
#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <map>

#include "runtime/bootstrap/gpu_sharing.hpp"

namespace {

using namespace idist::detail;
using Catch::Matchers::ContainsSubstring;
using Environment = std::map<std::string, std::string>;

Variables of(const Environment& environment) {
  return [environment](const char* name) {
    return environment.contains(name) ? std::optional(environment.at(name)) : std::nullopt;
  };
}

Placement place(const Environment& environment) { return read_placement(of(environment), {}, {}); }

BootstrapMethod method(const Environment& environment, const std::string& init_method = "env://") {
  return choose_bootstrap_method(init_method, place(environment), of(environment));
}

Environment second_of_two(Environment more = {}) {
  more.insert({{"RANK", "1"}, {"WORLD_SIZE", "2"}});
  return more;
}

}  // namespace

TEST_CASE("a half-set or absurd environment is refused with the variable's name") {
  const std::vector<std::pair<Environment, std::string>> cases = {
      {{{"RANK", "0"}}, "RANK is set but WORLD_SIZE is not"},
      {{{"WORLD_SIZE", "1"}}, "WORLD_SIZE is set but RANK is not"},
      {{{"LOCAL_RANK", "0"}}, "LOCAL_RANK is set but WORLD_SIZE is not"},
      {{{"OMPI_COMM_WORLD_RANK", "0"}}, "OMPI_COMM_WORLD_SIZE is not"},
      {{{"MPI_LOCALRANKID", "0"}}, "PMI_SIZE is not"},
      {{{"HOROVOD_SIZE", "2"}}, "HOROVOD_RANK is not"},
      {{{"RANK", "2"}, {"WORLD_SIZE", "2"}}, "RANK is '2', but must be a whole number from 0 to 1"},
      {{{"RANK", "0"}, {"WORLD_SIZE", "2x"}}, "WORLD_SIZE is '2x'"},
      {second_of_two({{"LOCAL_RANK", "1"}, {"LOCAL_WORLD_SIZE", "1"}}), "LOCAL_RANK is '1'"},
      {second_of_two(), "MASTER_ADDR and MASTER_PORT are not set"},
      {second_of_two({{"MASTER_ADDR", "a"}}), "MASTER_PORT is not set"},
      {second_of_two({{"MASTER_PORT", "1"}}), "MASTER_ADDR is not set"},
      {second_of_two({{"MASTER_ADDR", "a"}, {"MASTER_PORT", "65536"}}), "MASTER_PORT is '65536'"},
      {{{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "4"}}, "rank 1 of 4 but MASTER_ADDR"},
  };
  for (const auto& [environment, message] : cases) CHECK_THROWS_WITH(method(environment), ContainsSubstring(message));
}

TEST_CASE("a process is alone with no launcher, also in a batch script") {
  CHECK(std::holds_alternative<via::Alone>(method({})));
  CHECK(std::holds_alternative<via::Alone>(method({{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}})));
  const Environment submitted_from_a_step{
      {"ENVIRONMENT", "BATCH"}, {"SLURM_JOB_ID", "2"}, {"SLURM_STEP_ID", "0"}, {"SLURM_STEP_NUM_TASKS", "4"},
      {"SLURM_PROCID", "0"},    {"PMI_JOBID", "1.0"},  {"PMI_RANK", "0"},      {"PMI_SIZE", "4"}};
  CHECK(std::holds_alternative<via::Alone>(method(submitted_from_a_step)));
  CHECK_THROWS_WITH(method({}, "tcp://a:1"), ContainsSubstring("does not say which rank"));
}

TEST_CASE("the innermost launcher wins, and the caller's numbers win over it") {
  const Environment nested = second_of_two({{"LOCAL_RANK", "1"}, {"PMI_RANK", "5"}, {"PMI_SIZE", "8"}});
  CHECK(place(nested).size == 2);
  CHECK(read_placement(of(nested), 1, 2).local_rank == 1);
  const Placement renumbered = read_placement(of(nested), 3, 4);
  CHECK((renumbered.rank == 3 && renumbered.size == 4 && !renumbered.local_rank));
  CHECK_THROWS_WITH(read_placement(of({}), 0, {}), ContainsSubstring("rank and world_size go together"));
}

TEST_CASE("the launcher serves only the port that it named") {
  const Environment launched =
      second_of_two({{"MASTER_ADDR", "a"}, {"MASTER_PORT", "7"}, {"TORCHELASTIC_USE_AGENT_STORE", "True"}});
  CHECK(std::get<via::AtAddress>(method(launched)).launcher_serves);
  const auto other = std::get<via::AtAddress>(method(launched, "tcp://[fd00::1]:8"));
  CHECK((!other.launcher_serves && other.endpoint.host == "fd00::1" && other.endpoint.text() == "[fd00::1]:8"));
}

TEST_CASE("a malformed init_method is refused") {
  for (const char* text :
       {"", "http://a:1", "tcp://a", "tcp://:1", "tcp://a:0", "tcp://::1:5", "file://", "file:///a?rank=0"}) {
    CHECK_THROWS_WITH(parse_init_method(text), ContainsSubstring("init_method"));
  }
}

TEST_CASE("host names give the layout of interleaved, unequal nodes") {
  const std::vector<std::string> hosts = {"b", "a", "b", "c", "b"};
  const std::vector<std::array<int, 3>> expected = {{0, 3, 0}, {0, 1, 1}, {1, 3, 0}, {0, 1, 2}, {2, 3, 0}};
  for (int rank = 0; rank < 5; ++rank) {
    const Layout layout = layout_of({.rank = rank, .size = 5}, hosts);
    CHECK(std::array{layout.local_rank, layout.local_size, layout.node_rank} == expected[rank]);
    CHECK(layout.node_count == 3);
  }
}

TEST_CASE("ranks may not share a GPU, unless NCCL has been told to allow it") {
  const auto on = [](char gpu, const std::string& host, const Environment& environment = {}) {
    return claim_gpu({gpu}, host, of(environment));
  };
  CHECK_THROWS_WITH(require_own_gpus(std::array{on('a', "n1"), on('b', "n1"), on('b', "n1")}),
                    ContainsSubstring("ranks 1-2 have the same GPU"));
  CHECK_NOTHROW(require_own_gpus(std::array{on('a', "n1"), on('b', "n1"), on('a', "container")}));
  CHECK_NOTHROW(
      require_own_gpus(std::array{on('a', "n1", {{"NCCL_HOSTID", "0"}}), on('a', "n1", {{"NCCL_HOSTID", "1"}})}));
  const GpuClaim sharing = on('a', "n1", {{"NCCL_MULTI_RANK_GPU_ENABLE", "1"}});
  CHECK_NOTHROW(require_own_gpus(std::array{sharing, sharing}));
}
