// Reads the signals, input, questions and heartbeats that a launcher gets on stdin from the remote launcher that
// started it.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <functional>
#include <string>
#include <utility>

#include "launcher/control/frames.hpp"
#include "launcher/control/status.hpp"
#include "launcher/control/tunnel.hpp"
#include "launcher/input/worker_input.hpp"
#include "launcher/process/descriptor.hpp"
#include "rendezvous/net/alarm.hpp"
#include "rendezvous/session/liveness.hpp"

namespace idistrun::agent {

// Must live as long as the event loop runs.
class ControlConnection {
 public:
  struct Handlers {
    std::function<void(int signal)> signal;
    std::function<void(const control::StatusQuestion& question)> status;
    std::function<void(const control::TunnelPacket& packet)> tunnel;
    std::function<void(const std::string& size)> window;
    std::function<void()> lost;
  };

  ControlConnection(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, input::WorkerInput& input,
                    Handlers handlers)
      : node_(spec.control->node),
        input_(input),
        handlers_(std::move(handlers)),
        from_upstream_(executor, process::Descriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "dup").release()),
        liveness_(spec.rendezvous.node_timeout),
        alarm_(executor, [this] { beat(); }) {
    from_upstream_.non_blocking(true);
    read();
    beat();
  }

  // Under srun: the remote launcher has read all of our output.
  void when_released(std::function<void()> released) { released_ = std::move(released); }

 private:
  void read() {
    const auto on_readable = [this](boost::system::error_code error) {
      std::array<char, 65536> buffer;
      const std::size_t size = from_upstream_.read_some(boost::asio::buffer(buffer), error);
      if (error && error != boost::asio::error::would_block) return handlers_.lost();
      silent_beats_ = 0;
      received_.append(buffer.data(), size);
      while (const auto frame = control::take_frame(received_)) hear(*frame);
      read();
    };
    from_upstream_.async_wait(boost::asio::posix::stream_descriptor::wait_read, on_readable);
  }

  void hear(const control::Frame& frame) {
    using Kind = control::Frame::Kind;
    if (frame.kind == Kind::input) {
      input_.add(control::decode_input(frame.payload));
    } else if (frame.kind == Kind::status) {
      if (const auto question = control::decode_question(frame.payload); question.node == node_)
        handlers_.status(question);
    } else if (frame.kind == Kind::tunnel) {
      if (const auto packet = control::decode_packet(frame.payload); packet && packet->node == node_)
        handlers_.tunnel(*packet);
    } else if (frame.kind == Kind::window) {
      handlers_.window(frame.payload);
    } else if (frame.kind == Kind::release && released_) {
      if (frame.payload.find(" " + std::to_string(node_) + " ") != std::string::npos) std::exchange(released_, {})();
    } else if (frame.kind == Kind::signal || (frame.kind == Kind::signal_first && node_ == 0)) {
      handlers_.signal(frame.payload.at(0));
    }
  }

  void beat() {
    if (liveness_.is_lost(++silent_beats_)) return handlers_.lost();
    alarm_.set(std::chrono::steady_clock::now() + liveness_.interval());
  }

  int node_;
  input::WorkerInput& input_;
  Handlers handlers_;
  boost::asio::posix::stream_descriptor from_upstream_;
  std::string received_;
  std::function<void()> released_;
  membership::Liveness liveness_;
  long silent_beats_ = 0;
  net::Alarm alarm_;
};

}  // namespace idistrun::agent
