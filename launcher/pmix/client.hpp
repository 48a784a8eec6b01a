// One process's connection to the agent's PMIx port, which is passed through to libpmix once a helper is ready.
//
// Open MPI 5 becomes a job of one if its connection ends early, so an end at libpmix is not passed on.
#pragma once

#include <array>
#include <boost/asio/ip/tcp.hpp>
#include <functional>
#include <memory>
#include <string>

#include "launcher/pmix/messages.hpp"

namespace idistrun::pmix {

class Client : public std::enable_shared_from_this<Client> {
 public:
  using Socket = boost::asio::ip::tcp::socket;

  // None is called after close().
  struct Handlers {
    std::function<void(std::uint32_t rank)> greeted;
    std::function<void()> dropped;  // by libpmix; the connection to the client stays open
    std::function<void()> closed;
  };

  Client(Socket socket, std::string name_space);

  void start(Handlers handlers);
  void pass_through(int port, const std::string& credential);
  void close();

  bool is_passed_through() const { return is_passed_through_; }
  // Whether its process has closed it, even if the event loop has not got to that yet.
  bool has_hung_up();

 private:
  using Buffer = std::array<char, 16384>;

  void receive_greeting();
  void copy(Socket& from, Socket& to, Buffer& buffer);
  void end(const Socket& broken);

  Socket socket_;
  Socket server_;
  std::string name_space_;
  Handlers handlers_;
  std::string opening_;  // what it has sent before it is passed through
  Greeting greeting_;
  Buffer requests_{};
  Buffer answers_{};
  bool is_passed_through_ = false;
};

}  // namespace idistrun::pmix
