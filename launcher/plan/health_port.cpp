// Where probes and metrics are served.
#include <arpa/inet.h>

#include "launcher/config/endpoints.hpp"
#include "launcher/plan/plan.hpp"

namespace idistrun::plan {
namespace {

job::HealthPortSpec read_health_port(const cli::Setting& setting, int job_port) {
  const std::size_t colon = setting.value.rfind(':');
  const bool has_address = colon != std::string::npos;
  const auto port = cli::parse_integer(setting.value.substr(has_address ? colon + 1 : 0), 1, config::highest_port);
  std::string address = has_address ? setting.value.substr(0, colon) : "";
  const bool is_v6 = address.starts_with('[') && address.ends_with(']');
  if (is_v6) address = address.substr(1, address.size() - 2);
  if (address == "localhost") address = "127.0.0.1";
  in6_addr parsed{};
  if (!port || (!address.empty() && inet_pton(is_v6 ? AF_INET6 : AF_INET, address.c_str(), &parsed) != 1))
    setting.reject("expected a port from 1 to 65535, or an IP address and a port, such as 127.0.0.1:9099");
  if (*port == job_port) setting.reject("the job's nodes meet at that port; choose another");
  return {address, *port, setting.origin};
}

}  // namespace

void plan_health_port(const PlanInput& input, job::JobSpec& spec) {
  if (const auto option = input.settings.find("health-port")) {
    spec.health_port = read_health_port(*option, spec.rendezvous.port);
  } else if (const auto variable = input.variable("TORCHELASTIC_HEALTH_CHECK_PORT")) {
    // torchrun runs the job whatever this says.
    try {
      spec.health_port = read_health_port(*variable, spec.rendezvous.port);
    } catch (const cli::UsageError& error) {
      spec.notices.push_back(std::string("going on without probes and metrics: ") + error.what());
    }
  }
}

}  // namespace idistrun::plan
