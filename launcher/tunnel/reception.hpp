// Takes the workers' connections in the launcher that the user has started, and passes each to whom it is for.
//
// That launcher has a caller if idistrun.launch() has started it. The caller gets a message R with each connection that
// is for it, and at the end a message V with the root cause's rank, a blank and the verdict. It gets D when
// a debugger's prompt opens and E when that has ended, since the terminal sends Ctrl-C to the caller too.
#pragma once

#include <fmt/format.h>

#include <boost/asio/posix/stream_descriptor.hpp>
#include <deque>
#include <functional>

#include "launcher/job/spec.hpp"
#include "launcher/tunnel/debug_console.hpp"
#include "runtime/base/unix_socket.hpp"

namespace idistrun::tunnel {

// Must live as long as the event loop runs.
class Reception {
 public:
  Reception(const job::JobSpec& spec, output::OutputSinks& sinks, events::Journal& journal, input::InputSource& input,
            std::function<void()> caller_died)
      : debuggers_(spec.output, sinks, journal, input, [this](bool is_open) { tell_caller(is_open ? "D" : "E"); }),
        caller_(sinks.executor()) {
    if (!spec.caller) return;
    caller_.assign(*spec.caller);
    // It never writes.
    caller_.async_wait(Link::wait_read, [died = std::move(caller_died)](boost::system::error_code error) {
      if (!error) died();
    });
  }

  void admit(Visitor visitor) {
    if (visitor.wants == Visitor::Wants::prompt) return debuggers_.admit(std::move(visitor));
    if (!caller_.is_open()) return;
    for_caller_.push_back(std::move(visitor));
    if (for_caller_.size() == 1) hand_over();
  }

  // Returns whether a debugger has taken the Ctrl-C.
  bool interrupt_debugger() const { return debuggers_.interrupt(); }

  // With the verdict.
  void close(std::optional<int> rank, std::string_view text) {
    constexpr std::size_t text_limit = 60'000;
    debuggers_.close();
    if (!caller_.is_open()) return;
    tell_caller(fmt::format("V{} {}", rank ? std::to_string(*rank) : "", text.substr(0, text_limit)));
    for_caller_.clear();
    caller_.close();
  }

 private:
  using Link = boost::asio::posix::stream_descriptor;

  void tell_caller(const std::string& message) {
    if (caller_.is_open()) idist::unix_socket::send(caller_.native_handle(), message);
  }

  void hand_over() {
    for (; !for_caller_.empty(); for_caller_.pop_front()) {
      if (idist::unix_socket::send(caller_.native_handle(), "R", {for_caller_.front().socket.native_handle()}))
        continue;
      if (errno == EAGAIN) return caller_.async_wait(Link::wait_write, [this](auto /*error*/) { hand_over(); });
    }
  }

  DebugConsole debuggers_;
  Link caller_;
  std::deque<Visitor> for_caller_;
};

}  // namespace idistrun::tunnel
