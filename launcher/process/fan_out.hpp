// Copies our stdin to several pipes, at the pace of the slowest that is still open.
#pragma once

#include <thread>
#include <vector>

#include "launcher/process/descriptor.hpp"

namespace idistrun::process {

// On a thread of its own, since stdin is shared with the shell and so must stay blocking.
class FanOut {
 public:
  explicit FanOut(std::vector<Descriptor> pipes);
  FanOut(const FanOut&) = delete;
  FanOut& operator=(const FanOut&) = delete;
  ~FanOut();

 private:
  void copy(std::vector<Descriptor> pipes) const;
  bool wait_for(int descriptor, short event) const;

  Pipe cancel_ = open_pipe();
  std::thread thread_;
};

}  // namespace idistrun::process
