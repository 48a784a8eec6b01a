// Whether the nodes meet through etcd or a shared file, and where that is.
#include <algorithm>
#include <array>

#include "launcher/config/endpoints.hpp"
#include "launcher/plan/plan.hpp"

namespace idistrun::plan {
namespace {

constexpr int etcd_port = 2379;
constexpr std::string_view file_scheme = "file://";
constexpr std::array etcd_keys{"protocol", "etcd_prefix", "ca_cert",      "cacert",
                               "ssl_cert", "cert",        "ssl_cert_key", "key"};

bool names_file(const cli::Settings& settings, const config::Conf& conf) {
  const auto type = conf.find("store_type");
  const std::string store = type == conf.end() ? "tcp" : cli::lower_case(type->second.value);
  if (store != "tcp" && store != "file") type->second.reject("expected tcp or file");
  return store == "file" || settings.text("rdzv-backend") == "file" ||
         settings.text("rdzv-endpoint").starts_with(file_scheme);
}

job::RegistrySpec plan_shared_file(const PlanInput& input) {
  const auto endpoint = input.settings.find("rdzv-endpoint");
  if (!endpoint) {
    throw cli::UsageError(
        "nodes that meet through a file need --rdzv-endpoint PATH, on a file system that they all share");
  }
  const std::string path = endpoint->value.substr(endpoint->value.starts_with(file_scheme) ? file_scheme.size() : 0);
  const auto colon = path.rfind(':');
  const bool is_port = colon != std::string::npos && path.find('/') == std::string::npos &&
                       cli::parse_integer(path.substr(colon + 1), 0, config::highest_port);
  if (path.empty() || is_port) endpoint->reject("expected the path of a file, such as /shared/jobs/rendezvous");
  return {.path = path.starts_with('/') || input.machine.folder.empty() ? path : input.machine.folder + "/" + path};
}

// torchrun's two etcd backends have different names for each file. Both names work here.
std::string tls_file(const PlanInput& input, const config::Conf& conf, const job::RegistrySpec& spec,
                     std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (!conf.contains(key)) continue;
    const cli::Setting& file = conf.at(key);
    if (!spec.uses_tls) file.reject("this is for TLS; add protocol=https, or leave it out");
    if (input.machine.inspect(file.value).kind != job::FileFacts::Kind::file) file.reject("there is no such file");
    return file.value;
  }
  return "";
}

job::RegistrySpec plan_etcd(const PlanInput& input, const config::Conf& conf) {
  job::RegistrySpec spec{.prefix = conf.contains("etcd_prefix") ? conf.at("etcd_prefix").value : "/idistrun"};
  while (spec.prefix.ends_with('/')) spec.prefix.pop_back();
  std::string protocol = conf.contains("protocol") ? cli::lower_case(conf.at("protocol").value) : "";
  if (!protocol.empty() && protocol != "http" && protocol != "https") {
    conf.at("protocol").reject("expected http or https");
  }
  const cli::Setting list = input.settings.find("rdzv-endpoint").value_or(cli::Setting{"localhost"});
  for (std::string text : config::endpoint_texts(list)) {
    if (text.starts_with("http://") || text.starts_with("https://")) {
      const std::string scheme = text.substr(0, text.find(':'));
      if (!protocol.empty() && protocol != scheme) list.reject("this mixes http and https; give one protocol");
      protocol = scheme;
      text.erase(0, text.find("//") + 2);
      if (text.ends_with('/')) text.pop_back();
    }
    const config::HostPort endpoint = config::parse_endpoint(list, text);
    spec.endpoints.emplace_back(endpoint.host,
                                endpoint.port ? endpoint.port->integer(1, config::highest_port) : etcd_port);
  }
  spec.uses_tls = protocol == "https";
  spec.authority_file = tls_file(input, conf, spec, {"ca_cert", "cacert"});
  spec.certificate_file = tls_file(input, conf, spec, {"ssl_cert", "cert"});
  spec.key_file = tls_file(input, conf, spec, {"ssl_cert_key", "key"});
  if (spec.certificate_file.empty() && !spec.key_file.empty()) {
    throw cli::UsageError("--rdzv-conf names a key but no certificate; add ssl_cert=FILE");
  }
  return spec;
}

}  // namespace

bool is_etcd_key(std::string_view key) { return std::ranges::count(etcd_keys, key) > 0; }

bool plan_registry(const PlanInput& input, job::RendezvousSpec& spec, std::vector<std::string>& notices) {
  const config::Conf conf = config::parse_conf(input.settings);
  const bool is_etcd = input.settings.text("rdzv-backend").starts_with("etcd");
  const bool is_file = names_file(input.settings, conf);
  if (is_etcd && is_file) input.settings.find("rdzv-backend")->reject("a shared file is named too; give one of them");
  if (!is_etcd && !is_file) return false;
  spec.backend = job::RendezvousSpec::Backend::c10d;
  if (spec.max_nodes > 1) {
    spec.registry = is_etcd ? plan_etcd(input, conf) : plan_shared_file(input);
  } else if (is_etcd) {
    notices.push_back(input.settings.find("rdzv-backend")->origin + " has no effect: one node needs no etcd");
  }
  return true;
}

}  // namespace idistrun::plan
