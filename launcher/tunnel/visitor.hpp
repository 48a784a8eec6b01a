// A worker's connection to the launcher that the user has started, which may be on another machine.
#pragma once

#include <boost/asio/local/stream_protocol.hpp>
#include <functional>
#include <memory>
#include <string>

namespace idistrun::tunnel {

using Socket = boost::asio::local::stream_protocol::socket;

struct Visitor {
  // The worker's first byte, as in launcher/hook/debugger.py and runtime/python/idistrun/_rank.py.
  enum class Wants : char { prompt = 'D', caller = 'C' };

  Socket socket;
  Wants wants = Wants::prompt;
  int rank = 0;
  std::string host;
  bool is_local = false;            // so it can be handed a descriptor
  std::shared_ptr<void> held;       // for as long as the connection lasts
  std::function<void()> interrupt;  // sends SIGINT to the process that has connected
};

}  // namespace idistrun::tunnel
