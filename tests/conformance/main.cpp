// conformance BACKEND: runs every check as one rank of whatever job it finds itself in.
#include <idist/parallel.hpp>
#include <iostream>

#include "tests/conformance/suite.hpp"

namespace {

// torch_xla cannot copy these to its device. Of a complex128 it keeps only the real part.
bool xla_lacks(at::ScalarType dtype) {
  return c10::isFloat8Type(dtype) || dtype == at::kComplexHalf || dtype == at::kComplexDouble;
}

void check_group(const idist::Group& group, const std::vector<at::ScalarType>& dtypes) {
  // c10d's operations have no kernels for XLA.
  const bool is_xla = idist::device().is_xla();
  suite::check_process_group({group, is_xla ? c10::kCPU : idist::device(), dtypes});
  if (!group.is_member()) return suite::check_outsiders(group);
  std::vector<suite::Stage> stages = {{group, idist::device(), dtypes}};
  if (is_xla) std::erase_if(stages.front().dtypes, xla_lacks);
  if (!idist::device().is_cpu()) stages.push_back({group, c10::kCPU, {at::kFloat}});
  for (const suite::Stage& stage : stages) {
    suite::check_reductions(stage);
    suite::check_movement(stage);
    suite::check_messages(stage);
  }
  suite::check_sizes(group);
  suite::check_values(group);
  suite::check_one_rank_helpers(group);
}

void check_all(int /*local_rank*/) {
  suite::check_bad_arguments();
  check_group({}, suite::all_dtypes());

  // Groups that overlap, in which a member's position differs from its rank.
  const int last = idist::get_world_size() - 1;
  std::vector<idist::Group> groups = {idist::new_group({last})};
  if (last >= 2) groups.push_back(idist::new_group({last, 1}));
  if (last >= 3) groups.push_back(idist::new_group({3, 0, 2}));
  for (const idist::Group& group : groups) {
    suite::expect(std::ranges::is_sorted(group.ranks()) && idist::get_world_size(group) == std::ssize(group.ranks()));
    check_group(group, {at::kFloat});
  }
  groups.emplace_back();
  suite::check_concurrent_calls(groups);
  std::cout << c10::str("rank ", idist::get_rank(), " of ", last + 1, " passed ", suite::checks_so_far(), " checks on ",
                        idist::backend(), "\n");
}

}  // namespace

int main(int argc, char** argv) try {
  idist::Parallel({.backend = argc > 1 ? argv[1] : "auto", .timeout = std::chrono::minutes(2)}).run(check_all);
} catch (const std::exception& error) {
  std::cerr << error.what() + std::string("\n");
  return 1;
}
