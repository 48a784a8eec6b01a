// Asks a Python worker's child for its stack, through the pipe that hook/child_stack.py has given it.
#pragma once

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <chrono>

#include "launcher/diagnosis/stacks.hpp"
#include "launcher/process/vitals.hpp"
#include "runtime/base/descriptor.hpp"
#include "runtime/base/progress_page.hpp"

namespace idistrun::inspect {

class ChildStack {
 public:
  // Does nothing unless `child` is in the worker's session, and a signal would not disturb it.
  ChildStack(pid_t worker, const membership::Loader& child) {
    const auto own = process::read_vitals(worker), its = process::read_vitals(child.pid);
    const int signal = idist::progress::stack_signal();
    if (!own || !its || its->session != own->session || !process::would_catch(child.pid, signal) ||
        process::would_wake(child.pid))
      return;
    const std::string path = fmt::format("/proc/{}/fd/{}", child.pid, child.descriptor);
    if (struct stat facts{}; stat(path.c_str(), &facts) != 0 || !S_ISFIFO(facts.st_mode)) return;
    pipe_ = idist::Descriptor(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
    // What came too late for an earlier question.
    read_some();
    text_.clear();
    if (pipe_) process::signal_main_thread(child.pid, signal);
    end_ = Clock::now() + timeout;
  }

  // To be called at short intervals. Nothing marks the end of a dump.
  bool is_ready() {
    if (pipe_ && read_some()) end_ = Clock::now() + gap;
    if (Clock::now() >= end_) pipe_ = {};
    return !pipe_;
  }

  std::vector<diagnosis::StackFrame> frames() const {
    std::vector<diagnosis::StackFrame> stack;
    std::string_view rest = text_;
    for (std::size_t end = 0; (end = rest.find('\n')) != std::string_view::npos; rest.remove_prefix(end + 1)) {
      if (stack.size() < idist::progress::frame_limit) diagnosis::read_python_frame(rest.substr(0, end), stack);
      // Further out are the frames of the process that forked it.
      if (!stack.empty() && stack.back().function == "_worker_loop") break;
    }
    return stack;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds timeout{1000}, gap{60};

  bool read_some() {
    std::array<char, 65536> buffer;
    const ssize_t size = text_.size() < buffer.size() ? read(pipe_.get(), buffer.data(), buffer.size()) : 0;
    if (size > 0) text_.append(buffer.data(), size);
    return size > 0;
  }

  idist::Descriptor pipe_;
  std::string text_;
  Clock::time_point end_;
};

}  // namespace idistrun::inspect
