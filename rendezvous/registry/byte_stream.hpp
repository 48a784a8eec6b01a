// A blocking connection to a server, with or without TLS. Every call gives up at its deadline, and throws
// RegistryError.
#pragma once

#include <span>
#include <string_view>

#include "rendezvous/registry/registry.hpp"

namespace idistrun::registry {

class ByteStream {
 public:
  virtual ~ByteStream() = default;

  virtual void send(std::string_view bytes, Clock::time_point deadline) = 0;
  // 0 at the end of the stream.
  virtual std::size_t receive(std::span<char> buffer, Clock::time_point deadline) = 0;
  virtual std::string own_address() const = 0;
};

struct TlsFiles {
  std::string authority;  // empty for those that the system trusts
  std::string certificate;
  std::string key;  // empty if it is in the certificate's file
};

std::unique_ptr<ByteStream> connect_tcp(const std::string& host, int port, Clock::time_point deadline);

// The server's certificate must be valid for `host`.
std::unique_ptr<ByteStream> connect_tls(const std::string& host, int port, const TlsFiles& files,
                                        Clock::time_point deadline);

}  // namespace idistrun::registry
