#include "launcher/job/endpoints.hpp"

#include <fmt/format.h>

#include "launcher/job/hosts.hpp"

namespace idistrun::job {

std::string checked_host(const Setting& setting, std::string_view text) {
  text = trimmed(text);
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  std::string host(text);
  if (is_host(host)) return host;
  setting.reject(
      "expected one host name or address, such as n1, 10.0.0.1 or [fd00::1]; only --rdzv-endpoint adds :PORT");
}

Endpoint parse_endpoint(const Setting& setting, std::string_view text) {
  const auto colon = text.ends_with(']') || is_ipv6(std::string(text)) ? std::string_view::npos : text.rfind(':');
  Endpoint endpoint{checked_host(setting, text.substr(0, colon))};
  if (colon != std::string_view::npos) {
    endpoint.port = Setting{std::string(text.substr(colon + 1)), "the port of " + setting.origin};
  }
  return endpoint;
}

bool means_localhost(const std::string& host) { return is_loopback(host) || host == "0.0.0.0" || host == "::"; }

std::vector<std::string> endpoint_texts(const Setting& setting) {
  std::vector<std::string> texts = split(setting.value, ',');
  if (texts.empty() || texts.size() > endpoint_limit) {
    setting.reject(fmt::format("expected from 1 to {} of HOST:PORT, with commas between them", endpoint_limit));
  }
  return texts;
}

Conf parse_conf(const Settings& settings) {
  Conf conf;
  const auto setting = settings.find("rdzv-conf");
  if (!setting) return conf;
  for (const std::string& entry : split(setting->value, ',')) {
    const auto equals = entry.find('=');
    const std::string key(trimmed(std::string_view(entry).substr(0, equals)));
    const std::string value(equals == std::string::npos ? "" : trimmed(std::string_view(entry).substr(equals + 1)));
    if (key.empty() || value.empty()) setting->reject("expected KEY=VALUE,KEY=VALUE");
    conf[key] = {value, setting->origin + " " + key};
  }
  return conf;
}

}  // namespace idistrun::job
