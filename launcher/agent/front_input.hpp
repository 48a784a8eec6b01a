// Passes a front's stdin to the nodes that may read it, never more than a window ahead of the slowest.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <functional>
#include <map>
#include <memory>

#include "launcher/job/front_spec.hpp"
#include "launcher/placement/frames.hpp"
#include "launcher/process/fan_out.hpp"

namespace idistrun::agent {

// Must live as long as the event loop runs.
class FrontInput {
 public:
  using Send = std::function<void(int carrier, const placement::Frame& frame)>;

  FrontInput(const boost::asio::any_io_executor& executor, const job::FrontSpec& spec, Send send);

  // In an elastic job, the node has said that it now has the rank that reads.
  void follow(int node, int carrier);
  // The node has taken half a window more.
  void took(int node);
  void forget(int carrier);
  void stop();

 private:
  std::size_t room();
  void read();

  const job::FrontSpec& spec_;
  Send send_;
  boost::asio::posix::stream_descriptor pipe_;
  std::unique_ptr<process::FanOut> copier_;
  std::map<int, int> readers_;        // each node's carrier
  std::map<int, std::size_t> ahead_;  // by node: sent, and not known to be taken
  bool has_ended_ = false;
  bool reading_ = false;
};

}  // namespace idistrun::agent
