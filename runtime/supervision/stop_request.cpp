// stop_requested(): turns SIGTERM and SIGUSR1 on any rank into an answer that all ranks get at the same call.
#include "runtime/supervision/stop_request.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <exception>
#include <idist/supervision.hpp>
#include <idist/values.hpp>
#include <mutex>

#include "runtime/base/stop_request.hpp"
#include "runtime/supervision/failure.hpp"

namespace idist {
namespace detail {
namespace {

// Signal numbers, or 0. The handler, on any thread, writes the first; stop_requested() reads it and writes the second.
std::atomic<int> stop_signal_received;
std::atomic<int> stop_signal_agreed;
// Set by the handler, and read by PeerWatch's thread.
std::atomic<bool> has_swallowed_term;
static_assert(std::atomic<int>::is_always_lock_free);

// Both are set before the handler is.
pid_t stop_listener;
std::array<struct sigaction, NSIG> earlier_actions;

void on_stop_signal(int signal, siginfo_t* info, void* machine) {
  stop_signal_received = signal;
  const struct sigaction& earlier = earlier_actions[signal];
  if (earlier.sa_handler != SIG_DFL) {
    (earlier.sa_flags & SA_SIGINFO) != 0 ? earlier.sa_sigaction(signal, info, machine) : earlier.sa_handler(signal);
  } else if (::getpid() != stop_listener) {
    // A forked child has inherited this handler, but asks nobody whether to stop.
    ::sigaction(signal, &earlier, nullptr);
    ::raise(signal);
  } else if (signal == SIGTERM) {
    has_swallowed_term = true;
  }
}

void listen_for(int signal) {
  struct sigaction& earlier = earlier_actions[signal];
  ::sigaction(signal, nullptr, &earlier);
  if (earlier.sa_handler == SIG_IGN) return;
  struct sigaction action = earlier;
  // The program's own handler may count on interrupting its system calls.
  const int kept = earlier.sa_handler == SIG_DFL ? SA_RESTART : earlier.sa_flags & (SA_RESTART | SA_ONSTACK);
  action.sa_flags = SA_SIGINFO | kept;
  action.sa_sigaction = on_stop_signal;
  ::sigaction(signal, &action, nullptr);
}

// Not earlier: if saving crashed, the record would pass for the reason.
void record_stop_on_exit(int status, void* /*argument*/) {
  if (exits_on_request(status)) record_failure(std::make_exception_ptr(stop_request::record(stop_signal_agreed)));
}

void listen_for_stop() {
  stop_listener = ::getpid();
  listen_for(SIGTERM);
  listen_for(SIGUSR1);
  ::on_exit(record_stop_on_exit, nullptr);
}

}  // namespace

bool exits_on_request(int status) {
  return status == stop_request::exit_code && stop_signal_agreed != 0 && ::getpid() == stop_listener;
}

bool has_unanswered_term() { return has_swallowed_term && stop_signal_agreed == 0; }

std::function<void()>& before_stop_request() {
  static std::function<void()> hook;
  return hook;
}

}  // namespace detail

bool stop_requested() {
  static std::once_flag listening;
  std::call_once(listening, detail::listen_for_stop);
  if (detail::before_stop_request()) detail::before_stop_request()();
  // Also a rank that knows the answer takes part, since it may have learned it before it joined these others.
  const int known = detail::stop_signal_agreed;
  detail::stop_signal_agreed = all_reduce(known != 0 ? known : detail::stop_signal_received.load(), Op::Max);
  return detail::stop_signal_agreed != 0;
}

}  // namespace idist
