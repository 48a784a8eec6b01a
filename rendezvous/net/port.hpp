// Accepts on the job's one port, and sorts callers by their first byte into launchers and clients of the store.
// Until then a caller is a stranger: there is a limit on their number, their time and the bytes that they may send.
#pragma once

#include <boost/asio/awaitable.hpp>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "rendezvous/net/framed_socket.hpp"
#include "rendezvous/net/listener.hpp"

namespace idistrun::net {

inline constexpr std::size_t stranger_limit = 4096;
inline constexpr std::chrono::seconds stranger_timeout{30};

// Must live as long as the event loop runs.
class Port {
 public:
  struct Handlers {
    std::function<void(Greeted greeted, const std::string& first_payload)> launcher;  // may throw ProtocolError
    std::function<void(Socket socket)> store_client;
    std::function<void(const std::string& text)> warn;
  };

  Port(Listener listener, Secret secret, Handlers handlers);

  // 0 once it is released.
  int number() const;

  // Stops listening. Connections that have been handed over stay open.
  void release(bool keep_claim);

 private:
  struct Stranger {
    std::shared_ptr<Socket> socket;  // with the coroutine that identifies it
    std::chrono::steady_clock::time_point expiry;
  };

  boost::asio::awaitable<void> accept();
  boost::asio::awaitable<void> identify(std::uint64_t number, std::shared_ptr<Socket> socket);
  boost::asio::awaitable<void> greet(Socket& socket);
  boost::asio::awaitable<void> expire();
  void evict_oldest();

  Listener listener_;
  Secret secret_;
  Handlers handlers_;
  std::size_t capacity_;
  std::map<std::uint64_t, Stranger> strangers_;  // in the order of their arrival
  std::uint64_t arrivals_ = 0;
  bool expiring_ = false;
  int warnings_ = 0;
};

}  // namespace idistrun::net
