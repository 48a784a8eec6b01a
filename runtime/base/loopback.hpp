// Which hosts mean this machine wherever they are used, without asking a name server.
#pragma once

#include <arpa/inet.h>
#include <strings.h>

#include <string>

namespace idist {

inline constexpr const char* loopback_address = "127.0.0.1";

// "localhost" becomes loopback_address, whatever the name service makes of it. So do 0.0.0.0 and ::, which mean that
// to connect(2).
inline std::string without_localhost(const std::string& host) {
  return strcasecmp(host.c_str(), "localhost") == 0 || host == "0.0.0.0" || host == "::" ? loopback_address : host;
}

// Takes an address, or the name localhost.
inline bool is_loopback(const std::string& host) {
  if (in_addr v4{}; inet_pton(AF_INET, host.c_str(), &v4) == 1) {
    return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
  }
  if (in6_addr v6{}; inet_pton(AF_INET6, host.c_str(), &v6) == 1) return IN6_IS_ADDR_LOOPBACK(&v6);
  return strcasecmp(host.c_str(), "localhost") == 0;
}

// Whether a call to it leads to whichever machine makes the call.
inline bool means_localhost(const std::string& host) { return is_loopback(without_localhost(host)); }

}  // namespace idist
