// Translates between the job's terms and the rendezvous's, which do not know each other.
#pragma once

#include "launcher/job/worker.hpp"
#include "rendezvous/net/driver.hpp"
#include "rendezvous/registry/registry.hpp"

namespace idistrun::agent {

// With a new identity at each call.
net::RendezvousDriver::Settings driver_settings(const job::JobSpec& spec);
registry::RegistryTiming registry_timing(const job::JobSpec& spec);
// Null for a job without one. Never blocks: what is wrong with it shows in the first exchange.
std::unique_ptr<registry::Registry> open_registry(const boost::asio::any_io_executor& executor,
                                                  const job::JobSpec& spec, registry::RegistryTiming timing);
job::RankAssignment assignment(const job::JobSpec& spec, const membership::Launch& launch);

// Notices about this node's options that have no effect in the job that it has joined.
std::vector<std::string> overruled_options(const job::JobSpec& spec, const membership::Start& start);

}  // namespace idistrun::agent
