// Reads the signals, input and heartbeats that a launcher gets on stdin from the remote launcher that started it.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <functional>
#include <string>
#include <utility>

#include "launcher/control/frames.hpp"
#include "launcher/input/worker_input.hpp"
#include "rendezvous/session/liveness.hpp"

namespace idistrun::agent {

// Must live as long as the event loop runs.
class ControlConnection {
 public:
  struct Handlers {
    std::function<void(int signal)> signal;
    std::function<void()> lost;
  };

  ControlConnection(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, input::WorkerInput& input,
                    Handlers handlers);

  // Under srun: the remote launcher has read all of our output.
  void when_released(std::function<void()> released) { released_ = std::move(released); }

 private:
  void read();
  void hear(const control::Frame& frame);
  void beat();

  const job::JobSpec& spec_;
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
