#include "launcher/agent/front_line.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "launcher/process/descriptor.hpp"

namespace idistrun::agent {

using boost::asio::posix::stream_descriptor;
using placement::Frame;

FrontLine::FrontLine(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, Journal& journal,
                     Handlers handlers)
    : spec_(spec),
      journal_(journal),
      handlers_(std::move(handlers)),
      from_front_(executor, process::Descriptor(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "dup").release()),
      to_workers_(executor),
      liveness_(spec.rendezvous.node_timeout),
      alarm_(executor, [this] { beat(); }) {
  process::Pipe pipe = process::open_pipe();
  dup2(pipe.read_end.get(), STDIN_FILENO);
  to_workers_.assign(pipe.write_end.release());
  to_workers_.non_blocking(true);
  from_front_.non_blocking(true);
  read();
  beat();
}

void FrontLine::start_generation(bool has_reader) {
  has_reader = has_reader || spec_.output.stdin_rank == job::OutputSpec::all_ranks;
  if (has_reader && spec_.rendezvous.is_elastic) journal_.wants_input();
  if (!has_reader && !spec_.rendezvous.is_elastic) discard_input();
}

void FrontLine::discard_input() {
  boost::system::error_code ignored;
  to_workers_.close(ignored);
}

void FrontLine::read() {
  from_front_.async_wait(stream_descriptor::wait_read, [this](boost::system::error_code error) {
    std::array<char, 65536> buffer;
    const std::size_t size = from_front_.read_some(boost::asio::buffer(buffer), error);
    if (error && error != boost::asio::error::would_block) return handlers_.lost();
    silent_beats_ = 0;
    received_.append(buffer.data(), size);
    while (auto frame = placement::take_frame(received_)) hear(std::move(*frame));
    read();
  });
}

void FrontLine::hear(Frame frame) {
  if (frame.kind == Frame::Kind::reader) {
    is_reader_ = frame.payload == std::to_string(spec_.front->node) ||
                 (is_reader_ && spec_.output.stdin_rank == job::OutputSpec::all_ranks);
  } else if (frame.kind == Frame::Kind::input && (is_reader_ || !spec_.rendezvous.is_elastic)) {
    input_.push_back(std::move(frame.payload));
    if (!feeding_) feed_workers();
  } else if (frame.kind == Frame::Kind::signal || (frame.kind == Frame::Kind::signal_first && spec_.front->node == 0)) {
    handlers_.signal(frame.payload.at(0));
  }
}

void FrontLine::feed_workers() {
  while (!input_.empty()) {
    std::string& piece = input_.front();
    if (piece.empty()) discard_input();
    boost::system::error_code error;
    std::size_t size = piece.size();
    if (to_workers_.is_open()) size = to_workers_.write_some(boost::asio::buffer(piece), error);
    if (error) {
      feeding_ = true;
      return to_workers_.async_wait(stream_descriptor::wait_write, [this](boost::system::error_code /*error*/) {
        feeding_ = false;
        feed_workers();
      });
    }
    if (piece.erase(0, size).empty()) input_.pop_front();
    for (taken_ += size; taken_ >= placement::input_window / 2; taken_ -= placement::input_window / 2) {
      journal_.took_input();
    }
  }
}

void FrontLine::beat() {
  if (liveness_.judge(++silent_beats_) == membership::Liveness::Finding::lost) return handlers_.lost();
  alarm_.set(std::chrono::steady_clock::now() + liveness_.interval());
}

}  // namespace idistrun::agent
