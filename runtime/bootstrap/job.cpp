#include "runtime/bootstrap/job.hpp"

#include <algorithm>
#include <climits>
#include <future>
#include <idist/error.hpp>
#include <numeric>
#include <thread>

#include "runtime/base/variables.hpp"
#include "runtime/supervision/warning.hpp"

namespace idist::detail {
namespace {

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

bool wants_each_call_checked() {
  const std::string value = environment_variable("IDIST_CHECK").value_or("0");
  if (value != "0" && value != "1") throw Error("IDIST_CHECK is '" + value + "', but must be 0 or 1");
  return value == "1";
}

c10::Device gpu_for(int local_rank) {
  const int gpus = gpu_count();
  // A launcher may show each worker only its own GPU.
  if (gpus == 1 && environment_variable("CUDA_VISIBLE_DEVICES")) return {c10::kCUDA, 0};
  if (local_rank >= gpus) {
    throw Error("local rank " + std::to_string(local_rank) + " has no GPU of its own: " + hostname() + " has " +
                std::to_string(gpus) + "; start fewer workers per node, or choose gloo");
  }
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(local_rank)};
}

template <class Connect>
auto connecting(const char* call, const Connect& connect) try {
  return connect();
} catch (const Error&) {
  throw;
} catch (const std::exception& error) {
  throw CommunicationError(std::string(call) + " could not connect the ranks: " + gist_of(error));
}

// Gloo closes with a reset, so a rank that is through first may cut off its own last message to another.
void part(Communicator& all) {
  try {
    all.share({{.verb = Verb::Finalize}}, 0);
  } catch (const CommunicationError&) {
    return;
  }
}

}  // namespace

Job::Job() : groups_{std::make_shared<Communicator>(0, all_ranks(1), 0)} {}

Job::Job(std::string_view backend, const InitOptions& options, const Variables& variables,
         std::optional<int> local_rank)
    : timeout_(options.timeout) {
  if (timeout_.count() <= 0) throw Error("timeout must be above zero");
  Placement placement = read_placement(variables, options.rank, options.world_size);
  backend_ = choose_backend(backend, placement.size);
  Channels channels;
  if (backend_.transport == Transport::Mpi) {
    if (parse_init_method(options.init_method)) throw Error("MPI finds the ranks by itself; leave init_method out");
    const MpiWorld mpi = join_mpi(placement);
    placement.rank = mpi.rank;
    placement.size = mpi.size;
    channels.host = connecting("initialize", [&] { return mpi_channel(all_ranks(mpi.size), timeout_); });
  } else {
    const BootstrapMethod point = choose_bootstrap_method(options.init_method, placement, variables);
    if (!placement.is_stated && variables(variables::master_addr)) {
      notify("MASTER_ADDR is set but RANK and WORLD_SIZE are not, so this process runs alone");
    }
    if (backend_.transport != Transport::None) {
      // shm starts out as gloo, which it may have to remain.
      const std::string first_name = backend_.name == "shm" ? "gloo" : backend_.name;
      bootstrap_ = std::make_shared<Bootstrap>(point, placement, first_name, timeout_, channels);
    }
  }
  groups_ = {std::make_shared<Communicator>(0, all_ranks(placement.size), placement.rank, std::move(channels))};
  world()->has_foreign_ranks = bootstrap_ && bootstrap_->has_foreign_ranks();
  introduce(placement, local_rank);
}

Job::Job(Adopted group, const Variables& variables, std::optional<int> local_rank) {
  Placement placement = read_placement(variables, group.rank, group.size);
  Channels& channels = group.channels;
  backend_ = {(channels.gpu ? channels.gpu : channels.host).name(), channels.gpu ? Transport::Nccl : Transport::Gloo};
  if (channels.store)
    bootstrap_ = std::make_shared<Bootstrap>(*channels.store, group.rank, placement.is_one_node(), timeout_);
  if (bootstrap_) channels.store = bootstrap_->store_for(0);
  if (!channels.host) {
    if (!bootstrap_) throw Error("sync needs a process group that has a backend for the CPU, or a store");
    channels.host = connecting("sync", [&] { return bootstrap_->connect_gloo(0, group.rank, group.size).host; });
  }
  groups_ = {std::make_shared<Communicator>(0, all_ranks(group.size), group.rank, std::move(channels))};
  introduce(placement, local_rank);
}

// The ranks tell each other where they are, and each takes its device.
void Job::introduce(Placement placement, std::optional<int> local_rank) {
  struct Greeting {
    std::array<char, HOST_NAME_MAX + 1> host{};
    bool checks_each_call = false;
    bool refuses_shm = false;
    bool insists_on_shm = false;
  };
  Communicator& all = *world();
  const bool wants_shm = backend_.transport == Transport::Shm;
  Greeting own{.checks_each_call = wants_each_call_checked(),
               .refuses_shm = !wants_shm,
               .insists_on_shm = wants_shm && !backend_.may_use_gloo};
  hostname().copy(own.host.data(), own.host.size() - 1);
  const bool can_ask = !all.is_local() && !all.has_foreign_ranks;
  std::vector<std::string> hosts;
  std::optional<int> refusing;
  std::optional<int> insisting;
  for (const Greeting& one : can_ask ? all.share({{.verb = Verb::Initialize}}, own) : std::vector(all.size(), own)) {
    if (one.refuses_shm) refusing = hosts.size();
    if (one.insists_on_shm) insisting = hosts.size();
    hosts.emplace_back(one.host.data());
    all.checks_each_call |= one.checks_each_call;
  }
  if (local_rank) placement.local_rank = local_rank;
  layout_ = layout_of(placement, hosts);
  settle_on_shared_memory(refusing, insisting);
  stall_watch_.watch(world());

  if (backend_.transport == Transport::None && gpu_count() > 0) device_ = current_gpu();
  if (backend_.transport != Transport::Nccl) return;
  device_ = gpu_for(layout_.local_rank);
  select_gpu(device_);
  all.attach_gpu(all.channels().gpu ? all.channels().gpu : connect_gpu(0, all.ranks()), device_);
}

// `refusing` is a rank that asked for gloo by name, and `insisting` one that asked for shm.
void Job::settle_on_shared_memory(std::optional<int> refusing, std::optional<int> insisting) {
  if (refusing && insisting) {
    throw MismatchError("rank " + std::to_string(*insisting) + " has backend shm, but rank " +
                        std::to_string(*refusing) + " has gloo");
  }
  if (backend_.transport != Transport::Shm) return;
  backend_.may_use_gloo = !insisting;
  const bool has_foreign_ranks = world()->has_foreign_ranks;
  if (has_foreign_ranks && insisting) throw Error("cannot use backend 'shm': some ranks do not use idist; choose gloo");
  if (has_foreign_ranks || refusing || !share_memory(0, *world())) backend_.use_gloo();
}

// Returns false, on all members alike, if the group stays on Gloo.
bool Job::share_memory(int number, Communicator& group) const try {
  shm::Connection made =
      connecting("shm", [&] { return bootstrap_->connect_shm(number, group.host(), group.ranks()); });
  group.attach_shared_memory(Channel(std::move(made.backend)), std::move(made.engine));
  return true;
} catch (const CommunicationError&) {
  throw;
} catch (const Error& error) {
  if (!backend_.may_use_gloo) throw Error(std::string("cannot use backend 'shm': ") + error.what() + "; choose gloo");
  if (group.rank() == 0) notify(group.name() + " uses gloo, because " + error.what());
  return false;
}

Channel Job::connect_gpu(int number, const std::vector<int>& ranks) const {
  if (!make_nccl) throw Error("idist was built without NCCL, so it cannot make groups of GPUs");
  const auto rank = static_cast<int>(std::ranges::find(ranks, world()->rank()) - ranks.begin());
  const NcclGroup members{std::to_string(number), ranks, rank, device_, timeout_};
  return connecting("NCCL", [&] { return bootstrap_->connect_nccl(number, members); });
}

std::shared_ptr<Communicator> Job::new_group(std::vector<int> ranks) {
  Communicator& all = *world();
  std::ranges::sort(ranks);
  if (ranks.empty()) throw Error("new_group needs at least one rank");
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end()) {
    throw Error("new_group was given rank " + std::to_string(*twice) + " twice");
  }
  std::uint64_t hash = 0;
  for (const int rank : ranks) hash = mix(hash, all.position_of(rank, "a rank given to new_group"));
  if (all.is_local()) return world();
  if (!bootstrap_ && backend_.transport != Transport::Mpi) throw Error("new_group needs a process group with a store");
  all.agree({.verb = Verb::NewGroup, .shape = {std::ssize(ranks), static_cast<std::uint32_t>(hash)}});

  const int number = static_cast<int>(groups_.size());
  const auto own = std::ranges::find(ranks, all.rank());
  Channels channels;
  if (own != ranks.end()) {
    channels = connecting("new_group", [&] {
      if (!bootstrap_) return Channels{.host = mpi_channel(ranks, timeout_)};
      return bootstrap_->connect_gloo(number, static_cast<int>(own - ranks.begin()), static_cast<int>(ranks.size()));
    });
  }
  auto group = std::make_shared<Communicator>(number, ranks, all.rank(), std::move(channels));
  group->has_foreign_ranks = all.has_foreign_ranks;
  group->checks_each_call = all.checks_each_call;
  if (group->is_member() && all.engine()) share_memory(number, *group);
  if (group->is_member() && all.channels().gpu) group->attach_gpu(connect_gpu(number, ranks), device_);
  stall_watch_.watch(group);
  return groups_.emplace_back(std::move(group));
}

void Job::leave(bool is_exiting) {
  Communicator& all = *world();
  try {
    // The whole job first: a rank that is still in one of its barriers would never come to a smaller group.
    for (const auto& group : groups_) group->conclude();
    stall_watch_.stop();
    for (const auto& group : groups_) {
      const Channels& channels = group->channels();
      if (channels.gpu && !channels.are_borrowed && !is_exiting) channels.gpu.shut_down(/*in_order=*/true);
    }
    const bool can_wait = !all.is_local() && !all.has_foreign_ranks;
    // No rank loses the store while it needs it, and none comes back for a new context while the old store is there.
    if (can_wait) all.share({{.verb = Verb::Finalize}}, 0);
    if (bootstrap_) bootstrap_->dissolve();
    if (can_wait) part(all);
  } catch (...) {
    if (!is_exiting) abandon();
    if (backend_.transport == Transport::Mpi) mpi_module().give_up();
    throw;
  }
  if (is_exiting) return;
  for (const auto& group : groups_) group->close();
}

void Job::abandon() {
  if (backend_.transport == Transport::Mpi) mpi_module().give_up();
  stall_watch_.stop();
  if (bootstrap_) bootstrap_->dissolve();
  std::vector<Channels> remains;
  remains.reserve(groups_.size());
  for (const auto& group : groups_) remains.push_back(group->close());
  // Destroying a backend waits for its operations, and those may be waiting for ranks that will never come.
  std::packaged_task<void()> destroy([remains = std::move(remains)]() mutable {
    for (const Channels& channels : remains) {
      if (channels.engine) channels.engine->abort();
      if (channels.gpu && !channels.are_borrowed) channels.gpu.shut_down(/*in_order=*/false);
    }
    remains.clear();
  });
  const std::future<void> destroyed = destroy.get_future();
  std::thread(std::move(destroy)).detach();
  destroyed.wait_for(std::chrono::seconds(2));
}

}  // namespace idist::detail
