// Passes a front's stdin to the nodes that may read it, never more than a window ahead of the slowest.
#pragma once

#include <boost/asio/posix/stream_descriptor.hpp>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "launcher/job/front_spec.hpp"
#include "launcher/placement/frames.hpp"
#include "launcher/process/fan_out.hpp"

namespace idistrun::agent {

// Must live as long as the event loop runs.
class FrontInput {
 public:
  using Send = std::function<void(int carrier, const placement::Frame& frame)>;

  FrontInput(const boost::asio::any_io_executor& executor, const job::FrontSpec& spec, Send send);

  // The node has taken half a window more.
  void took(int node);
  void forget(int node);
  void stop();

 private:
  void read();

  Send send_;
  boost::asio::posix::stream_descriptor pipe_;
  std::unique_ptr<process::FanOut> copier_;
  std::set<int> carriers_;
  std::map<int, std::size_t> taken_;  // by node
  std::size_t sent_ = 0;
  bool reading_ = false;
};

}  // namespace idistrun::agent
