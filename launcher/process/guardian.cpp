#include "launcher/process/guardian.hpp"

#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <system_error>

namespace idistrun::process {
namespace {

using namespace std::chrono_literals;

pid_t guardian_pid = 0;

int dismissal_signal() { return SIGRTMIN; }

// SIGCHLD has the lower number, and so is taken first even if it came later.
bool is_dismissal_pending(pid_t agent) {
  sigset_t dismissal;
  sigemptyset(&dismissal);
  sigaddset(&dismissal, dismissal_signal());
  siginfo_t info{};
  const timespec no_wait{};
  return sigtimedwait(&dismissal, &info, &no_wait) > 0 && info.si_pid == agent;
}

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
  sigaddset(&blocked, dismissal_signal());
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

// Forwards signals to the agent, and stands in when that does not run. Time is counted in short waits, so that none
// passes while the guardian is stopped too, as when a scheduler suspends the whole job.
class AgentWatch {
 public:
  AgentWatch(pid_t agent, int lifeline, const GuardPolicy& policy)
      : agent_(agent), lifeline_(lifeline), policy_(policy) {}

  Exit forward_until_exit(const sigset_t& watched) {
    while (true) {
      siginfo_t info{};
      const int number = wait(watched, info);
      if (number == SIGCHLD) {
        note_child_signal();
        while (const auto exit = reap_one()) {
          if (exit->pid == agent_) return is_dismissal_pending(agent_) ? Exit{.code = exit->code} : *exit;
        }
      } else if (number == dismissal_signal()) {
        if (info.si_pid == agent_) return {.code = info.si_value.sival_int};
      } else if (number > 0) {
        const Forwarded forwarded{number, info.si_pid};
        // A full lifeline means thousands of unread signals, and one more adds nothing.
        if (write(lifeline_, &forwarded, sizeof forwarded) > 0 && number == SIGTSTP) raise(SIGSTOP);
        if (policy_.stop_signals.contains(number) && !unheard_for_) {
          stop_signal_ = number;
          unheard_for_ = 0ms;
        }
      }
    }
  }

 private:
  static constexpr auto step = 50ms;
  static constexpr auto hearing_time = 5s;

  void note_child_signal() {
    siginfo_t info{};
    if (waitid(P_PID, agent_, &info, WSTOPPED | WCONTINUED | WNOHANG) != 0 || info.si_pid == 0) return;
    stopped_for_ = info.si_code == CLD_STOPPED ? std::optional(0ms) : std::nullopt;
  }

  int wait(const sigset_t& watched, siginfo_t& info) {
    if (!stopped_for_ && !unheard_for_) return sigwaitinfo(&watched, &info);
    const timespec pause{0, std::chrono::nanoseconds(step).count()};
    const int number = sigtimedwait(&watched, &info, &pause);
    if (number > 0 || errno != EAGAIN) return number;
    if (stopped_for_) *stopped_for_ += step;
    if (stopped_for_ >= policy_.wake_after) kill(agent_, SIGCONT);
    if (unheard_for_) stand_in();
    return number;
  }

  // SIGCONT does not help one that a debugger holds, or that is stuck in the kernel.
  void stand_in() {
    if (int unread = 0; ioctl(lifeline_, FIONREAD, &unread) != 0 || unread == 0) return unheard_for_.reset();
    *unheard_for_ += step;
    if (*unheard_for_ == hearing_time) {
      for (const Vitals& each : descendants([this](const Vitals& child) { return child.pid != agent_; })) {
        if (each.parent == agent_ && each.group == each.pid) kill(-each.pid, stop_signal_);
      }
    }
    if (*unheard_for_ >= hearing_time + policy_.grace) kill(agent_, SIGKILL);
  }

  pid_t agent_;
  int lifeline_;
  const GuardPolicy& policy_;
  int stop_signal_ = 0;
  std::optional<std::chrono::milliseconds> stopped_for_;
  std::optional<std::chrono::milliseconds> unheard_for_;
};

}  // namespace

void defer_user_signals() {
  sigset_t deferred;
  sigemptyset(&deferred);
  sigaddset(&deferred, SIGUSR1);
  sigaddset(&deferred, SIGUSR2);
  sigprocmask(SIG_BLOCK, &deferred, nullptr);
}

void dismiss_guardian(int code) {
  if (getppid() == guardian_pid) sigqueue(guardian_pid, dismissal_signal(), {.sival_int = code});
}

Exit guard(const GuardPolicy& policy, const std::function<void(AgentPipes)>& agent) {
  std::set<int> signals = policy.stop_signals;
  signals.insert(policy.other_signals.begin(), policy.other_signals.end());
  sigset_t watched = block(signals);
  guardian_pid = getpid();
  // After `exec idistrun`, the shell's background jobs are our children, and none of our business.
  const std::vector<Vitals> inherited = descendants();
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

  sigaddset(&watched, dismissal_signal());
  const Exit exit = AgentWatch(pid, lifeline.write_end.get(), policy).forward_until_exit(watched);
  const bool is_dismissed = exit.pid == 0;
  if (!is_dismissed && (exit.code != 0 || exit.signal != 0)) {
    kill_descendants(kill_timeout, [&](const Vitals& child) {
      return child.session == getsid(0) || std::ranges::count(inherited, child.session, &Vitals::session) > 0;
    });
  }
  return exit;
}

}  // namespace idistrun::process
