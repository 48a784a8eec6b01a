// A launcher's line to the front that started it: orders, signals and input come on stdin, and reports go to stderr.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <deque>
#include <functional>
#include <optional>

#include "launcher/agent/journal.hpp"
#include "launcher/placement/frames.hpp"
#include "rendezvous/membership/liveness.hpp"

namespace idistrun::agent {

// Must live as long as the event loop runs. Puts a pipe in the place of stdin, for the workers.
class FrontLine {
 public:
  struct Handlers {
    std::function<void(int signal)> signal;
    std::function<void()> lost;
  };

  FrontLine(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, Journal& journal,
            Handlers handlers);

  // `has_reader` says whether the rank that reads stdin is on this node.
  void start_generation(bool has_reader);

 private:
  // For a node where no worker reads it. The front would else wait for this node for ever.
  void discard_input();
  void read();
  void hear(placement::Frame frame);
  void feed_workers();
  void beat();

  const job::JobSpec& spec_;
  Journal& journal_;
  Handlers handlers_;
  boost::asio::posix::stream_descriptor from_front_;
  boost::asio::posix::stream_descriptor to_workers_;
  std::string received_;
  std::deque<std::string> input_;  // within the front's window; an empty piece is the end
  std::size_t taken_ = 0;          // since the last report of it
  bool is_reader_ = false;         // in an elastic job, where srun brings every node all input
  bool feeding_ = false;
  membership::Liveness liveness_;
  long silent_beats_ = 0;
  net::Alarm alarm_;
};

}  // namespace idistrun::agent
