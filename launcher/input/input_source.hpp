// The end of launcher/control/input.hpp that has the stdin: a remote launcher, or an agent whose workers all read it.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <functional>
#include <map>
#include <optional>

#include "launcher/control/input.hpp"
#include "launcher/input/input_peek.hpp"
#include "rendezvous/net/alarm.hpp"

namespace idistrun::input {

// Must live as long as the event loop runs. It leaves stdin alone until a node asks for input.
class InputSource {
 public:
  // One remote process may lead to several nodes.
  using Send = std::function<void(int process, const control::Input& input)>;

  InputSource(const boost::asio::any_io_executor& executor, Send send);

  void hear(int node, int process, const control::InputProgress& progress);
  // While stdin is lent, as to a debugger, the workers get no more of it.
  void lend(bool is_lent);
  // For the borrower. `done` gets the next line, which lacks its newline only at the end of the input or if it has
  // 64 KiB. Null withdraws the request.
  void read_line(std::function<void(const std::string&)> done);
  void stop() { has_ended_ = true; }

 private:
  struct Reader {
    int process = 0;
    control::InputProgress progress;
  };

  InputPeek& input();
  void continue_line();
  std::size_t room() const;
  void send_more();
  void wait();

  Send send_;
  std::optional<InputPeek> stdin_;
  boost::asio::posix::stream_descriptor epoll_;
  net::Alarm look_again_;
  bool is_waiting_ = false;

  int generation_ = -1;
  std::map<int, Reader> readers_;  // by node
  std::uint64_t sent_ = 0;
  std::uint64_t taken_ = 0;
  bool has_ended_ = false;
  bool is_lent_ = false;
  std::function<void(const std::string&)> line_reader_;
  std::string line_;
  std::uint64_t borrowed_ = 0;  // of what the workers have been sent and have not read
};

}  // namespace idistrun::input
