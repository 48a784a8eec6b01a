// From a job's options to the registry that they name.
#pragma once

#include "launcher/job/spec.hpp"
#include "rendezvous/registry/registry.hpp"

namespace idistrun::agent {

// Null for a job without one. Never blocks: what is wrong with it shows in the first exchange.
std::unique_ptr<registry::Registry> open_registry(const boost::asio::any_io_executor& executor,
                                                  const job::JobSpec& spec, registry::RegistryTiming timing);

}  // namespace idistrun::agent
