// one_rank_only and one_rank_first, with a failure of the chosen rank passed on to the others.
#include <algorithm>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/one_rank.hpp>
#include <idist/values.hpp>

#include "runtime/collectives/communicator.hpp"
#include "runtime/supervision/failure.hpp"

namespace idist::detail {
namespace {

// Runs `fn` if this rank is chosen, then meets the others. If it threw on any rank, they all throw.
void run_and_meet(const std::function<void()>& fn, bool is_chosen, const Call& call, const Group& handle) {
  Communicator& group = *Access::communicator(handle);
  std::exception_ptr own;
  try {
    if (is_chosen) fn();
  } catch (...) {
    if (group.is_local() || group.has_foreign_ranks) throw;
    own = std::current_exception();
  }
  if (group.is_local()) return;
  if (group.has_foreign_ranks) return group.barrier(call);

  try {
    const std::vector<std::int64_t> threw = group.agree(call, own ? 1 : 0).second;
    const auto first = std::ranges::find(threw, 1);
    if (first == threw.end()) return;
    const int culprit = group.ranks()[first - threw.begin()];
    const std::string told = broadcast(own ? describe_exception(own) : "", culprit, handle);
    throw CommunicationError(c10::str("rank ", culprit, " failed in ", describe(Call{call.verb}), ": ", told));
  } catch (const Error&) {
    if (own) std::rethrow_exception(own);
    throw;
  }
}

}  // namespace

void one_rank_only(const std::function<void()>& fn, int rank, bool with_barrier, const Group& group) {
  const bool is_chosen = Access::communicator(group)->position_of(rank, "rank") == group.rank();
  if (with_barrier) {
    run_and_meet(fn, is_chosen, {.verb = Verb::OneRankOnly, .root = rank}, group);
  } else if (is_chosen) {
    fn();
  }
}

void one_rank_first(const std::function<void()>& fn, int rank, bool local, const Group& group) {
  if (local && (rank < 0 || rank >= get_nproc_per_node())) {
    throw Error(
        c10::str("local rank ", rank, " cannot go first: ", hostname(), " has ", get_nproc_per_node(), " ranks"));
  }
  const bool is_chosen =
      local ? rank == get_local_rank() : Access::communicator(group)->position_of(rank, "rank") == group.rank();
  run_and_meet(fn, is_chosen, {.verb = Verb::OneRankFirst, .root = rank}, group);
  if (!is_chosen) fn();
}

}  // namespace idist::detail
