#include "runtime/bootstrap/beacon.hpp"

#include <sys/socket.h>

#include <idist/error.hpp>

namespace idist::detail {
namespace {

Descriptor listen_for(const std::string& host, const std::string& name) {
  const std::vector<int> ports = slurm::ports_for(name);
  for (std::size_t i = 0;; ++i) {
    try {
      Endpoint endpoint{host, ports[i]};
      return listen_at(endpoint);
    } catch (const Error&) {
      if (i + 1 == ports.size()) throw;
    }
  }
}

}  // namespace

Beacon::Beacon(const std::string& host, const std::string& name, int store_port)
    : listener_(listen_for(host, name)), thread_([this, text = name + ":" + std::to_string(store_port)] {
        while (true) {
          const Descriptor caller(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
          if (caller.get() >= 0) {
            ::send(caller.get(), text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
          } else if (errno == EINVAL) {
            return;
          } else {
            std::this_thread::sleep_for(std::chrono::milliseconds(10));
          }
        }
      }) {}

Beacon::~Beacon() {
  ::shutdown(listener_.get(), SHUT_RDWR);  // which makes accept fail with EINVAL
  thread_.join();
}

std::optional<int> Beacon::read(const std::string& host, const std::string& name) {
  constexpr std::size_t longest_text = 256;
  for (const int port : slurm::ports_for(name)) {
    try {
      const auto heard = parse_endpoint(converse({host, port}, "", longest_text, std::chrono::seconds(2)));
      if (heard && heard->host == name) return heard->port;
    } catch (const CommunicationError&) {
      continue;
    }
  }
  return std::nullopt;
}

}  // namespace idist::detail
