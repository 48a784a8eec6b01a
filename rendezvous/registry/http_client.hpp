// Blocking HTTP requests to one server, over a connection that is kept. Throws RegistryError.
#pragma once

#include "rendezvous/registry/byte_stream.hpp"

namespace idistrun::registry {

struct HttpReply {
  unsigned status = 0;
  std::string body;
};

class HttpClient {
 public:
  HttpClient(std::string host, int port, std::optional<TlsFiles> tls);

  // A POST, or with no body a GET. It is never sent twice, unless it `may_repeat`.
  HttpReply request(const std::string& path, const std::string& body, bool may_repeat, Clock::time_point deadline);

  std::string name() const;
  const std::string& own_address() const { return own_address_; }  // empty for loopback

 private:
  HttpReply round_trip(const std::string& request, Clock::time_point deadline);

  std::string host_;
  int port_;
  std::optional<TlsFiles> tls_;
  std::unique_ptr<ByteStream> connection_;
  std::string own_address_;
};

}  // namespace idistrun::registry
