#include "launcher/agent/open_registry.hpp"

#include "rendezvous/registry/etcd.hpp"
#include "rendezvous/registry/shared_file.hpp"

namespace idistrun::agent {

std::unique_ptr<registry::Registry> open_registry(const boost::asio::any_io_executor& executor,
                                                  const job::JobSpec& spec, registry::RegistryTiming timing) {
  if (!spec.rendezvous.registry) return nullptr;
  const job::RegistrySpec& where = *spec.rendezvous.registry;
  const std::string& name = spec.rendezvous.stated_run_id;
  if (!where.path.empty()) return registry::open_shared_file(executor, where.path, name, timing);
  registry::EtcdConfig config{where.endpoints, where.prefix + "/run_" + (name.empty() ? "none" : name)};
  if (where.uses_tls) config.tls = {where.authority_file, where.certificate_file, where.key_file};
  return registry::open_etcd(executor, config, timing);
}

}  // namespace idistrun::agent
