// A blocking TCP connection, with or without TLS. Every call gives up at its deadline, and throws Failure.
#pragma once

#include <span>
#include <string_view>

#include "rendezvous/registry/blocking.hpp"
#include "runtime/base/descriptor.hpp"

namespace idistrun::registry {

struct TlsFiles {
  std::string authority;  // empty for those that the system trusts
  std::string certificate;
  std::string key;  // empty if it is in the certificate's file
};

class Connection {
 public:
  // With `tls`, the server's certificate must be valid for `host`.
  Connection(const std::string& host, int port, const std::optional<TlsFiles>& tls, Clock::time_point deadline);
  Connection(const Connection&) = delete;
  ~Connection();

  void send(std::string_view bytes, Clock::time_point deadline);

  // 0 at the end of the stream.
  std::size_t receive(std::span<char> buffer, Clock::time_point deadline);

  // Empty for loopback.
  std::string own_address() const;

 private:
  struct Tls;

  idist::Descriptor socket_;
  std::unique_ptr<Tls> tls_;
};

}  // namespace idistrun::registry
