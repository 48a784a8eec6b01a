// The entry as a key in etcd, through the JSON gateway of its v3 API. The key lives under its last writer's lease, and
// its version is the revision of that write.
#pragma once

#include <utility>
#include <vector>

#include "rendezvous/registry/byte_stream.hpp"

namespace idistrun::registry {

struct EtcdConfig {
  std::vector<std::pair<std::string, int>> endpoints;  // members of one cluster
  std::string key;
  std::optional<TlsFiles> tls;
};

std::unique_ptr<Registry> open_etcd(const boost::asio::any_io_executor& executor, const EtcdConfig& config,
                                    RegistryTiming timing);

}  // namespace idistrun::registry
