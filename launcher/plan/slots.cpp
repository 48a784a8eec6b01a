// How many workers each listed host gets, by its slots, -np and --nproc-per-node.
#include <fmt/format.h>

#include <algorithm>
#include <climits>
#include <span>

#include "launcher/plan/plan.hpp"

namespace idistrun::plan {
namespace {

// Of the first `count` hosts. One that counts its own workers has at least one.
int workers_on(const std::vector<config::Host>& hosts, std::size_t count) {
  int workers = 0;
  for (const config::Host& host : std::span(hosts).first(std::min(count, hosts.size())))
    workers += host.slots.value_or(1);
  return workers;
}

void check_size(int workers, std::string_view option) {
  if (workers <= config::job_worker_limit) return;
  throw config::LimitError(fmt::format("the hosts have {} slots, and the limit is {} workers; list fewer, or give {}",
                                       workers, config::job_worker_limit, option));
}

void fill_slots(const cli::Settings& settings, std::vector<config::Host>& hosts) {
  if (const auto count = settings.find("nnodes")) {
    const auto wanted = cli::parse_integer(count->value, 1, static_cast<int>(hosts.size()));
    if (!wanted) count->reject(fmt::format("{} hosts are listed; leave it out to use them all", hosts.size()));
    hosts.resize(*wanted);
  }
  const auto each = settings.find("nproc-per-node"), total = settings.find("num-proc");
  // A word such as gpu is for each node to count.
  if (each && !cli::parse_integer(each->value, INT_MIN, INT_MAX)) {
    if (total) total->reject("with " + each->origin + " " + each->value + " the nodes count the workers; leave it out");
    for (config::Host& host : hosts) host.slots.reset();
    return;
  }

  int left = total ? total->integer(1, INT_MAX) : INT_MAX, offered = 0, index = 0;
  const auto fallback = settings.find("slots-per-host");
  const int host_count = static_cast<int>(hosts.size());
  const bool spreads =
      total && !fallback && std::ranges::none_of(hosts, [](const config::Host& h) { return h.slots.has_value(); });
  for (config::Host& host : hosts) {
    int slots = host.slots.value_or(fallback ? fallback->integer(1, config::workers_per_node_limit) : 1);
    if (spreads) slots = std::min(config::workers_per_node_limit, (left - 1) / (host_count - index++) + 1);
    if (each) {
      slots = each->integer(1, config::workers_per_node_limit);
      if (host.slots && slots > *host.slots) each->reject(fmt::format("{} has only {} slots", host.name, *host.slots));
    }
    offered += slots;
    host.slots = std::min(slots, left);
    left -= *host.slots;
  }
  if (total && left > 0) total->reject(fmt::format("the hosts have only {} slots; give more, as in n1:8", offered));
  std::erase_if(hosts, [](const config::Host& host) { return host.slots == 0; });
}

}  // namespace

void check_stated_size(const cli::Settings& settings) {
  for (const char* name : {"num-proc", "min-np"}) {
    if (const auto total = settings.find(name);
        total && cli::parse_integer(total->value, config::job_worker_limit + 1, INT_MAX)) {
      total->reject(fmt::format("the limit is {} workers", config::job_worker_limit));
    }
  }
  const auto nodes = settings.find("nnodes");
  const auto each = cli::parse_integer(settings.text("nproc-per-node"), 1, config::workers_per_node_limit);
  if (nodes && each && !settings.find("num-proc") && node_bounds(*nodes).first * *each > config::job_worker_limit) {
    nodes->reject(
        fmt::format("with {} workers on each, that is past the limit of {} workers", *each, config::job_worker_limit));
  }
}

void assign_slots(const cli::Settings& settings, std::vector<config::Host>& hosts) {
  fill_slots(settings, hosts);
  check_size(workers_on(hosts, hosts.size()), "-np");
}

void assign_elastic_slots(cli::Settings settings, std::vector<config::Host>& hosts) {
  const auto nodes = settings.find("nnodes"), most = settings.find("max-np");
  settings.remove("nnodes");
  const bool spreads = !settings.find("host-discovery-script") && !settings.find("slots-per-host") &&
                       std::ranges::none_of(hosts, [](const config::Host& host) { return host.slots.has_value(); });
  if (const auto total = settings.find("num-proc"); total && spreads) {
    const int share = (total->integer(1, INT_MAX) - 1) / static_cast<int>(hosts.size()) + 1;
    settings.add("slots-per-host", {std::to_string(std::min(share, config::workers_per_node_limit)), total->origin});
  }
  settings.remove("num-proc");
  fill_slots(settings, hosts);
  const int workers = workers_on(hosts, nodes ? node_bounds(*nodes).second : config::node_limit);
  check_size(std::min(workers, most ? most->integer(1, INT_MAX) : INT_MAX), "--max-np");
}

}  // namespace idistrun::plan
