// The abstract Unix socket of an agent or a remote launcher. It hangs up on every other user.
#pragma once

#include <sys/types.h>

#include <boost/asio/local/stream_protocol.hpp>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "rendezvous/net/alarm.hpp"

namespace idistrun::inspect {

using Caller = std::shared_ptr<boost::asio::local::stream_protocol::socket>;

// Must live as long as the event loop runs.
class LocalListener {
 public:
  // `greet` is called once the caller's first byte can be read. Beyond `callers_limit`, the oldest is hung up on.
  LocalListener(const boost::asio::any_io_executor& executor, std::size_t callers_limit,
                std::function<void(const Caller&, pid_t)> greet);

  // Throws std::system_error.
  void open();
  void close() { acceptor_.close(); }

 private:
  void accept();

  std::size_t callers_limit_;
  std::function<void(const Caller&, pid_t)> greet_;
  boost::asio::local::stream_protocol::acceptor acceptor_;
  net::Alarm accept_again_;
  std::deque<Caller::weak_type> callers_;
};

// The connection ends after the text, unless somebody still holds it.
void send_answer(const Caller& caller, std::string text);

}  // namespace idistrun::inspect
