// A TCP connection between two agents, for the messages of messages.hpp and the parts that follow some of them.
// A message is its size in four bytes, and JSON.
#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <deque>
#include <memory>

#include "launcher/state/memory.hpp"
#include "launcher/state/messages.hpp"
#include "rendezvous/net/coroutine.hpp"

namespace idistrun::state {

template <class Result = void>
using Task = boost::asio::awaitable<Result>;

class Link : public std::enable_shared_from_this<Link> {
 public:
  static constexpr std::size_t message_limit = std::size_t{64} << 20;

  explicit Link(boost::asio::ip::tcp::socket socket) : socket_(std::move(socket)) {}

  // These three throw std::exception.
  Task<> connect(Address address, std::string token);
  Task<Message> receive(std::size_t limit = message_limit);
  // Without a buffer, the bytes are dropped.
  Task<> receive_part(Part part);

  // A failure closes the link, which its reader then finds.
  void send(const Message& message, Part part = {});
  void close();

 private:
  Task<> write_queue(std::shared_ptr<Link> alive);

  boost::asio::ip::tcp::socket socket_;
  std::deque<std::pair<std::string, Part>> queue_;  // the first is being written
  bool is_closed_ = false;
};

}  // namespace idistrun::state
