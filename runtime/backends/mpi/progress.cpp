#include "runtime/backends/mpi/progress.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <idist/error.hpp>
#include <list>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime/backends/waiting.hpp"
#include "runtime/base/stop_request.hpp"

namespace idist::detail::mpi {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

struct Running {
  Task task;
  Requests requests;
  Clock::time_point deadline;
  std::size_t finished = 0;
  int source = -1;
  std::exception_ptr error;
};

struct State {
  std::mutex mutex;
  std::condition_variable has_work;
  // Callers that want the lock. The progress thread yields to them, or its loop would starve them.
  std::atomic<int> waiting = 0;
  std::list<Running> running;
  std::list<Running> failed;
  Clock::time_point last_activity;
  bool has_thread = false;
  bool is_stopped = false;
  bool must_finalize = false;
  pid_t owner = 0;
};

// Never destroyed, since the thread is never joined.
State& state() {
  static State& instance = *new State;
  return instance;
}

std::unique_lock<std::mutex> acquire() {
  ++state().waiting;
  std::unique_lock lock(state().mutex);
  --state().waiting;
  return lock;
}

bool is_usable() {
  int is_finalized = 0;
  MPI_Finalized(&is_finalized);
  return !is_finalized && !state().is_stopped;
}

bool is_done(Running& one, Clock::time_point now) try {
  if (!is_usable()) throw std::runtime_error("MPI has been finalized");
  for (; one.finished < one.requests.all.size(); ++one.finished) {
    int is_complete = 0;
    MPI_Status status{};
    check(MPI_Test(&one.requests.all[one.finished], &is_complete, &status));
    if (!is_complete && now < one.deadline) return false;
    if (!is_complete) throw Timeout("Timed out waiting " + std::to_string(one.task.timeout.count()) + " ms for MPI");
    if (one.finished == 0) one.source = status.MPI_SOURCE;
    state().last_activity = now;
  }
  return true;
} catch (const std::exception&) {
  one.error = std::current_exception();
  state().must_finalize = false;
  return true;
}

std::list<Running> take_done() {
  std::list<Running> done;
  std::vector<const void*> busy_queues;
  const auto now = Clock::now();
  for (auto next = state().running.begin(); next != state().running.end();) {
    const auto one = next++;
    if (std::ranges::find(busy_queues, one->task.queue) != busy_queues.end()) continue;
    if (is_done(*one, now)) {
      done.splice(done.end(), state().running, one);
    } else if (one->task.queue) {
      busy_queues.push_back(one->task.queue);
    }
  }
  return done;
}

void make_progress() {
  State& all = state();
  for (;;) {
    std::unique_lock lock(all.mutex);
    all.has_work.wait(lock, [&] { return !all.running.empty() && !all.is_stopped; });
    std::list<Running> done = take_done();
    const bool is_idle = Clock::now() - all.last_activity > 10ms;
    lock.unlock();
    for (const Running& one : done) one.task.done(one.source, one.error);
    done.remove_if([](const Running& one) { return !one.error; });
    all.failed.splice(all.failed.end(), done);
    // A long wait is for a rank that is late, and not worth a whole core.
    if (is_idle) std::this_thread::sleep_for(20us);
    do std::this_thread::yield();
    while (all.waiting > 0);
  }
}

void finalize_on_exit(int status, void* /*argument*/) {
  if (state().owner != ::getpid()) return;
  const auto lock = acquire();
  const bool is_orderly = status == 0 || status == stop_request::exit_code;
  if (is_orderly && state().must_finalize && is_usable()) MPI_Finalize();
  state().is_stopped = true;
}

}  // namespace

void check(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw std::runtime_error("MPI: " + std::string(text.data(), length));
}

MpiWorld start() {
  const auto lock = acquire();
  if (!is_usable()) throw Error("this program has called MPI_Finalize, after which MPI cannot start again");
  int is_initialized = 0;
  int level = MPI_THREAD_SINGLE;
  check(MPI_Initialized(&is_initialized));
  check(is_initialized ? MPI_Query_thread(&level) : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level));
  if (level < MPI_THREAD_SERIALIZED) {
    throw Error("idist calls MPI from a thread of its own; initialize MPI with MPI_THREAD_MULTIPLE");
  }
  if (!std::exchange(state().has_thread, true)) {
    state().must_finalize = !is_initialized;
    state().owner = ::getpid();
    ::on_exit(finalize_on_exit, nullptr);
    std::thread(make_progress).detach();
  }
  MpiWorld world{};
  check(MPI_Comm_rank(MPI_COMM_WORLD, &world.rank));
  check(MPI_Comm_size(MPI_COMM_WORLD, &world.size));
  return world;
}

void give_up() {
  const auto lock = acquire();
  state().must_finalize = false;
}

void exclusively(const std::function<void()>& calls) {
  const auto lock = acquire();
  if (is_usable()) calls();
}

void submit(Task task) {
  {
    const auto lock = acquire();
    if (!is_usable()) throw std::runtime_error("MPI has been finalized");
    Requests requests;
    task.post(requests);
    state().last_activity = Clock::now();
    const auto deadline = state().last_activity + task.timeout;
    state().running.push_back({std::move(task), std::move(requests), deadline});
  }
  state().has_work.notify_one();
}

}  // namespace idist::detail::mpi
