#include "launcher/process/signal_watch.hpp"

#include <sys/signalfd.h>
#include <unistd.h>

#include <boost/asio/steady_timer.hpp>

namespace idistrun::process {
namespace {

using boost::asio::posix::stream_descriptor;
using boost::system::error_code;

// SLURM signals either every process of a step or only the first. This is how long it gets to reach the agent too.
constexpr std::chrono::milliseconds scheduler_sweep_time{500};

bool is_scheduler(pid_t sender) { return sender > 0 && process_name(sender) == "slurmstepd"; }

}  // namespace

SignalWatch::SignalWatch(const boost::asio::any_io_executor& executor, AgentPipes pipes, Handlers handlers)
    : own_signals_(executor, pipes.signals.release()),
      lifeline_(executor, pipes.lifeline.release()),
      handlers_(std::move(handlers)) {
  watch_own_signals();
  watch_lifeline();
}

void SignalWatch::watch_own_signals() {
  own_signals_.async_wait(stream_descriptor::wait_read, [this](error_code /*error*/) {
    bool child_ended = false;
    for (signalfd_siginfo info{}; read(own_signals_.native_handle(), &info, sizeof info) == sizeof info;) {
      const int signal = static_cast<int>(info.ssi_signo);
      child_ended = child_ended || signal == SIGCHLD;
      if (signal != SIGCHLD) hear(signal, direct, is_scheduler(static_cast<pid_t>(info.ssi_pid)));
    }
    // Last, since a worker may have died of the very signal that came with it.
    if (child_ended) handlers_.signal(SIGCHLD, false);
    watch_own_signals();
  });
}

void SignalWatch::watch_lifeline() {
  lifeline_.async_wait(stream_descriptor::wait_read, [this](error_code /*error*/) {
    Forwarded forwarded{};
    const ssize_t size = read(lifeline_.native_handle(), &forwarded, sizeof forwarded);
    if (size == 0) return handlers_.guardian_died();
    if (size == sizeof forwarded) hear_forwarded(forwarded);
    watch_lifeline();
  });
}

void SignalWatch::hear_forwarded(const Forwarded& forwarded) {
  if (forwarded.sender == 0) return hear(forwarded.signal, from_terminal, false);
  if (!is_scheduler(forwarded.sender)) return hear(forwarded.signal, through_guardian, false);
  auto timer = std::make_shared<boost::asio::steady_timer>(lifeline_.get_executor(), scheduler_sweep_time);
  timer->async_wait(
      [this, timer, signal = forwarded.signal](error_code /*error*/) { hear(signal, through_guardian, false); });
}

void SignalWatch::hear(int signal, Path path, bool delivered) {
  if (!merger_.is_new(signal, path, std::chrono::steady_clock::now())) return;
  if (signal == SIGINT && path == from_terminal && handlers_.takes_ctrl_c()) return;
  handlers_.signal(signal, delivered);
}

}  // namespace idistrun::process
