// Hears each signal once, whether it was sent to the guardian, to the agent, or to both.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <functional>

#include "launcher/process/guardian.hpp"
#include "rendezvous/protocol/signal_merger.hpp"

namespace idistrun::process {

// Must live as long as the event loop runs.
class SignalWatch {
 public:
  struct Handlers {
    // `delivered`: the sender has signalled the workers too.
    std::function<void(int signal, bool delivered)> signal;
    std::function<void()> guardian_died;
    // Is offered the terminal's SIGINT first. If it takes that, `signal` hears of no copy of it.
    std::function<bool()> takes_ctrl_c;
  };

  SignalWatch(const boost::asio::any_io_executor& executor, AgentPipes pipes, Handlers handlers);

  void hear_from_upstream(int signal) { hear(signal, serve_flag, false); }

 private:
  // The terminal is apart, since a wrapper may forward a Ctrl-C that the terminal has sent us too.
  enum Path : std::uint64_t { direct, through_guardian, from_terminal, serve_flag };

  void watch_own_signals();
  void watch_lifeline();
  void hear_forwarded(const Forwarded& forwarded);
  void hear(int signal, Path path, bool delivered);

  boost::asio::posix::stream_descriptor own_signals_;
  boost::asio::posix::stream_descriptor lifeline_;
  Handlers handlers_;
  membership::SignalMerger merger_;
};

}  // namespace idistrun::process
