#include "launcher/agent/control_connection.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "launcher/process/descriptor.hpp"

namespace idistrun::agent {

using boost::asio::posix::stream_descriptor;
using control::Frame;

ControlConnection::ControlConnection(const boost::asio::any_io_executor& executor, const job::JobSpec& spec,
                                     input::WorkerInput& input, Handlers handlers)
    : spec_(spec),
      input_(input),
      handlers_(std::move(handlers)),
      from_upstream_(executor, process::Descriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "dup").release()),
      liveness_(spec.rendezvous.node_timeout),
      alarm_(executor, [this] { beat(); }) {
  from_upstream_.non_blocking(true);
  read();
  beat();
}

void ControlConnection::read() {
  from_upstream_.async_wait(stream_descriptor::wait_read, [this](boost::system::error_code error) {
    std::array<char, 65536> buffer;
    const std::size_t size = from_upstream_.read_some(boost::asio::buffer(buffer), error);
    if (error && error != boost::asio::error::would_block) return handlers_.lost();
    silent_beats_ = 0;
    received_.append(buffer.data(), size);
    while (const auto frame = control::take_frame(received_)) hear(*frame);
    read();
  });
}

void ControlConnection::hear(const Frame& frame) {
  if (frame.kind == Frame::Kind::input) {
    input_.add(control::decode_input(frame.payload));
  } else if (frame.kind == Frame::Kind::release && released_) {
    if (frame.payload.find(" " + std::to_string(spec_.control->node) + " ") != std::string::npos) {
      std::exchange(released_, nullptr)();
    }
  } else if (frame.kind == Frame::Kind::signal ||
             (frame.kind == Frame::Kind::signal_first && spec_.control->node == 0)) {
    handlers_.signal(frame.payload.at(0));
  }
}

void ControlConnection::beat() {
  if (liveness_.judge(++silent_beats_) == membership::Liveness::Finding::lost) return handlers_.lost();
  alarm_.set(std::chrono::steady_clock::now() + liveness_.interval());
}

}  // namespace idistrun::agent
