#include "launcher/config/endpoints.hpp"

#include <fmt/format.h>

#include "launcher/config/hosts.hpp"

namespace idistrun::config {

std::string checked_host(const cli::Setting& setting, std::string_view text) {
  text = cli::trimmed(text);
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  std::string host(text);
  if (is_host(host)) return host;
  setting.reject(
      "expected one host name or address, such as n1, 10.0.0.1 or [fd00::1]; only --rdzv-endpoint adds :PORT");
}

HostPort parse_endpoint(const cli::Setting& setting, std::string_view text) {
  const auto colon = text.ends_with(']') || is_ipv6(std::string(text)) ? std::string_view::npos : text.rfind(':');
  HostPort endpoint{checked_host(setting, text.substr(0, colon))};
  if (colon != std::string_view::npos) {
    endpoint.port = cli::Setting{std::string(text.substr(colon + 1)), "the port of " + setting.origin};
  }
  return endpoint;
}

std::vector<std::string> endpoint_texts(const cli::Setting& setting) {
  std::vector<std::string> texts = cli::split(setting.value, ',');
  if (texts.empty() || texts.size() > endpoint_limit) {
    setting.reject(fmt::format("expected from 1 to {} of HOST:PORT, with commas between them", endpoint_limit));
  }
  return texts;
}

Conf parse_conf(const cli::Settings& settings) {
  Conf conf;
  const auto setting = settings.find("rdzv-conf");
  for (const std::string& entry : cli::split(settings.text("rdzv-conf"), ',')) {
    const auto equals = entry.find('=');
    const std::string key(cli::trimmed(entry.substr(0, equals)));
    const std::string value(cli::trimmed(equals == std::string::npos ? "" : entry.substr(equals + 1)));
    if (key.empty() || value.empty()) setting->reject("expected KEY=VALUE,KEY=VALUE");
    conf[key] = {value, setting->origin + " " + key};
  }
  return conf;
}

}  // namespace idistrun::config
