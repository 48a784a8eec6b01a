#include "runtime/bootstrap/job.hpp"

#include <ATen/core/functional.h>

#include <algorithm>
#include <climits>
#include <future>
#include <idist/error.hpp>
#include <thread>

namespace idist::detail {
namespace {

bool wants_each_call_checked() {
  const std::string value = environment_variable("IDIST_CHECK").value_or("0");
  if (value != "0" && value != "1") throw Error("IDIST_CHECK is '" + value + "', but must be 0 or 1");
  return value == "1";
}

// Gloo closes with a reset, so the rank that finishes first may cut off its own last message to another.
void last_barrier(Communicator& all) try {
  all.share({{.verb = Verb::Finalize}}, 0);
} catch (const CommunicationError&) {
  return;
}

}  // namespace

Job::Job() : groups_{std::make_shared<Communicator>(0, all_ranks(1), 0)} {}

Job::Job(std::string_view backend, const InitOptions& options, const Variables& variables,
         std::optional<int> local_rank) {
  if (options.timeout.count() <= 0) throw Error("timeout must be above zero");
  Placement placement = read_placement(variables, options.rank, options.world_size);
  backends_ = Backends(backend, placement.size, options.timeout);
  Channels channels = backends_.join(placement, options.init_method, variables);
  make_world(placement, std::move(channels), local_rank);
}

Job::Job(const Placement& placement, Channels channels, std::optional<int> local_rank) {
  make_world(placement, backends_.adopt(std::move(channels), placement), local_rank);
}

// The ranks tell each other where they are and what they want, and then complete their channels.
void Job::make_world(Placement placement, Channels channels, std::optional<int> local_rank) {
  struct RankInfo {
    std::array<char, HOST_NAME_MAX + 1> host{};
    bool checks_each_call;
    SharedMemoryUse shared_memory;
  };
  groups_ = {std::make_shared<Communicator>(0, all_ranks(placement.size), placement.rank, std::move(channels))};
  Communicator& all = *world();
  all.has_foreign_ranks = backends_.has_foreign_ranks();
  RankInfo own{.checks_each_call = wants_each_call_checked(), .shared_memory = backends_.shared_memory_use()};
  hostname().copy(own.host.data(), own.host.size() - 1);
  const bool can_ask = !all.is_local() && !all.has_foreign_ranks;
  std::vector<std::string> hosts;
  std::vector<SharedMemoryUse> uses;
  for (const RankInfo& one : can_ask ? all.share({{.verb = Verb::Initialize}}, own) : std::vector(all.size(), own)) {
    hosts.emplace_back(one.host.data());
    uses.push_back(one.shared_memory);
    all.checks_each_call |= one.checks_each_call;
  }
  if (local_rank) placement.local_rank = local_rank;
  layout_ = layout_of(placement, hosts);
  backends_.complete(all, uses, layout_);
  stall_watch_.watch(world());
  if (all.channels().device && all.host().capabilities().reports_closed_peers) peer_watch_.watch(all);
}

std::shared_ptr<Communicator> Job::new_group(std::vector<int> ranks, const GroupOptions& options) {
  Communicator& all = *world();
  std::ranges::sort(ranks);
  if (ranks.empty()) throw Error("new_group needs at least one rank");
  const auto twice = std::ranges::adjacent_find(ranks);
  if (twice != ranks.end()) throw Error("new_group was given rank " + std::to_string(*twice) + " twice");
  std::uint64_t hash = 0;
  for (const int rank : ranks) hash = mix(hash, all.position_of(rank, "a rank given to new_group"));
  if (options.timeout && options.timeout->count() <= 0) throw Error("new_group's timeout must be above zero");
  Backends backends = backends_.for_group(options, get_local_rank());
  if (all.is_local()) return world();
  for (const char letter : options.backend.value_or("")) hash = mix(hash, letter);
  if (!backends_.can_make_groups()) throw Error("new_group needs a process group with a store");
  all.agree({.verb = Verb::NewGroup, .shape = {std::ssize(ranks), static_cast<std::uint32_t>(hash)}});
  backends_.share_store_with(backends);

  auto group = std::make_shared<Communicator>(static_cast<int>(groups_.size()), ranks, all.rank());
  group->has_foreign_ranks = all.has_foreign_ranks;
  group->checks_each_call = all.checks_each_call;
  if (group->is_member()) backends.connect(*group);
  stall_watch_.watch(group);
  return groups_.emplace_back(std::move(group));
}

std::shared_ptr<Communicator> Job::side_group(const Communicator& group) const {
  auto side = std::make_shared<Communicator>(-1 - group.number(), group.ranks(), group.job_rank());
  if (group.size() == 1) return side;
  if (!backends_.can_make_groups()) throw Error("work in the background needs a process group with a store");
  backends_.for_background().connect(*side);
  return side;
}

void Job::conclude(bool is_exiting) try {
  if (std::exchange(has_concluded_, true)) return;
  // The whole job first: a rank that is still in one of its barriers would never come to a smaller group.
  for (const auto& group : groups_) group->conclude();
  for (const auto& group : groups_) {
    for (const auto& [_, attachment] : group->attachments) attachment->conclude(Access::group(group), !is_exiting);
  }
} catch (...) {
  backends_.give_up();
  throw;
}

void Job::leave(bool is_exiting) {
  Communicator& all = *world();
  try {
    conclude(is_exiting);
    stall_watch_.stop();
    peer_watch_.stop();
    if (!is_exiting) {
      for (const auto& group : groups_) group->channels().shut_down(/*in_order=*/true);
    }
    const bool can_wait = !all.is_local() && !all.has_foreign_ranks;
    // No rank loses the store while it needs it, and none comes back for a new context while the old store is there.
    if (can_wait) all.share({{.verb = Verb::Finalize}}, 0);
    backends_.close_store();
    if (can_wait) last_barrier(all);
  } catch (...) {
    if (!is_exiting) abandon();
    backends_.give_up();
    throw;
  }
  if (is_exiting) return;
  for (const auto& group : groups_) group->close();
}

void Job::abandon() {
  backends_.give_up();
  stall_watch_.stop();
  peer_watch_.stop();
  backends_.close_store();
  std::vector<Channels> closed = c10::fmap(groups_, [](const auto& group) { return group->close(); });
  // Destroying a backend waits for its operations, and those may be waiting for ranks that will never come.
  std::packaged_task<void()> destroy([closed = std::move(closed)]() mutable {
    for (const Channels& channels : closed) channels.shut_down(/*in_order=*/false);
    closed.clear();
  });
  const std::future<void> destroyed = destroy.get_future();
  std::thread(std::move(destroy)).detach();
  destroyed.wait_for(std::chrono::seconds(2));
}

}  // namespace idist::detail
