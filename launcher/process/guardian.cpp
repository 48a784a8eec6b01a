#include "launcher/process/guardian.hpp"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <system_error>

namespace idistrun::process {
namespace {

// Blocking, unlike a handler or SIG_IGN, is undone for a worker by one call, and leaves inherited dispositions alone.
sigset_t block(const std::set<int>& signals) {
  sigset_t watched;
  sigemptyset(&watched);
  for (const int number : signals) {
    if (struct sigaction current{}; sigaction(number, nullptr, &current) == 0 && current.sa_handler != SIG_IGN) {
      sigaddset(&watched, number);
    }
  }
  signal(SIGCHLD, SIG_DFL);  // ignored, it would discard exit codes
  sigaddset(&watched, SIGCHLD);
  sigset_t blocked = watched;
  // These two become errors of the write that caused them.
  sigaddset(&blocked, SIGPIPE);
  sigaddset(&blocked, SIGXFSZ);
  sigprocmask(SIG_SETMASK, &blocked, nullptr);
  return watched;
}

// A debugger that is killed at its prompt leaves the terminal without echo.
class TerminalModes {
 public:
  TerminalModes() : saved_(is_ours() && tcgetattr(STDIN_FILENO, &modes_) == 0) {}
  TerminalModes(const TerminalModes&) = delete;
  TerminalModes& operator=(const TerminalModes&) = delete;
  ~TerminalModes() {
    if (saved_ && is_ours()) tcsetattr(STDIN_FILENO, TCSANOW, &modes_);
  }

 private:
  // Not in the background, nor when a pager that we write to is in charge.
  static bool is_ours() { return isatty(STDOUT_FILENO) && tcgetpgrp(STDIN_FILENO) == getpgrp(); }

  termios modes_{};
  bool saved_;
};

class StopWatch {
 public:
  StopWatch(pid_t agent, std::optional<std::chrono::milliseconds> limit) : agent_(agent), limit_(limit) {}

  void look() {
    siginfo_t info{};
    if (!limit_ || waitid(P_PID, agent_, &info, WSTOPPED | WCONTINUED | WNOHANG) != 0 || info.si_pid == 0) return;
    left_ = info.si_code == CLD_STOPPED ? limit_ : std::nullopt;
  }

  // Time is counted in short waits, so that none passes while the guardian is stopped too.
  int wait(const sigset_t& watched, siginfo_t& info) {
    if (!left_) return sigwaitinfo(&watched, &info);
    constexpr std::chrono::milliseconds step{100};
    const timespec pause{0, std::chrono::nanoseconds(step).count()};
    const int number = sigtimedwait(&watched, &info, &pause);
    if (number > 0 || errno != EAGAIN) return number;
    *left_ -= step;
    // Again at each step, for those that forked meanwhile.
    look();
    if (!left_ || left_->count() > 0) return number;
    for (const Descendant& process : descendants([this](const Descendant& child) { return child.pid != agent_; })) {
      if (process.pid != agent_) kill(process.pid, SIGKILL);
    }
    return number;
  }

 private:
  pid_t agent_;
  std::optional<std::chrono::milliseconds> limit_;
  std::optional<std::chrono::milliseconds> left_;
};

Exit forward_until_exit(pid_t agent, const sigset_t& watched, int lifeline, StopWatch stops) {
  while (true) {
    siginfo_t info{};
    const int number = stops.wait(watched, info);
    if (number == SIGCHLD) {
      stops.look();
      while (const auto exit = reap_one()) {
        if (exit->pid == agent) return *exit;
      }
    } else if (number > 0) {
      const Forwarded forwarded{number, info.si_pid};
      // A full lifeline means thousands of unread signals, and one more adds nothing.
      if (write(lifeline, &forwarded, sizeof forwarded) > 0 && number == SIGTSTP) raise(SIGSTOP);
    }
  }
}

}  // namespace

Exit guard(const std::set<int>& signals, std::optional<std::chrono::milliseconds> stop_limit,
           const std::function<void(AgentLines)>& agent) {
  const sigset_t watched = block(signals);
  // After `exec idistrun`, the shell's background jobs are our children, and none of our business.
  const std::vector<Descendant> inherited = descendants();
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  Pipe lifeline = open_pipe();
  set_non_blocking(lifeline.write_end.get());
  set_non_blocking(lifeline.read_end.get());
  Descriptor own_signals(signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK), "signalfd");
  const TerminalModes modes;

  const pid_t pid = fork();
  if (pid < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid == 0) {
    lifeline.write_end = {};
    setsid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_NAME, "idistrun-agent");
    agent({std::move(lifeline.read_end), std::move(own_signals)});
    std::abort();
  }

  const Exit exit = forward_until_exit(pid, watched, lifeline.write_end.get(), StopWatch(pid, stop_limit));
  if (exit.code != 0 || exit.signal != 0) {
    kill_descendants(kill_patience, [&](const Descendant& child) {
      return child.session == getsid(0) || std::ranges::count(inherited, child.session, &Descendant::session) > 0;
    });
  }
  return exit;
}

}  // namespace idistrun::process
