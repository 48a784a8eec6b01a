// The agent's end of a helper: starts it, and exchanges messages with it.
#pragma once

#include <boost/asio/local/stream_protocol.hpp>
#include <functional>
#include <memory>
#include <string>

#include "launcher/pmix/helper.hpp"
#include "launcher/pmix/installation.hpp"
#include "launcher/pmix/messages.hpp"
#include "launcher/process/descriptor.hpp"

namespace idistrun::pmix {

class HelperLink : public std::enable_shared_from_this<HelperLink> {
 public:
  // Neither is called after close().
  struct Handlers {
    std::function<void(const Message&)> heard;
    std::function<void()> ended;
  };

  // Throws std::system_error.
  HelperLink(const boost::asio::any_io_executor& executor, const Layout& layout, const Installation& installation);

  void listen(Handlers handlers);
  // Hears now what the helper has said so far.
  void catch_up();
  void send(const Message& message);
  // The last line that it has printed; empty if none.
  std::string last_words() const;
  // The helper then exits by itself.
  void close();

 private:
  void await_messages();
  void write();

  boost::asio::local::stream_protocol::socket channel_;
  process::Descriptor output_;  // a pipe that drops what does not fit
  Handlers handlers_;
  std::string inbox_;
  std::string outbox_;
};

}  // namespace idistrun::pmix
